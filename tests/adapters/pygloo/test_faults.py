"""What goes wrong in a pygloo program raises `RuntimeError`, and never ends the process."""

import os
import signal
import socket
from datetime import timedelta

import numpy as np
import pytest
from support.pygloo_programs import connect
from support.ranks import in_thread, until_pending

import tensorwire as tw
from tensorwire.compat import pygloo

INT32 = pygloo.glooInt32
DATA = np.arange(8, dtype=np.int32)
AT = DATA.ctypes.data


@pytest.fixture
def pair():
    """Two contexts in this process. They could not connect if a blocked call held the GIL."""
    store = pygloo.rendezvous.HashStore()
    joins = [in_thread(connect, pygloo, rank, 2, store) for rank in range(2)]
    contexts = [join.result() for join in joins]
    del joins  # They would keep a dropped context alive.
    yield contexts
    for context in contexts:
        context.closeConnections()


def assert_still_works(pair):
    out = np.zeros(8, np.int32)
    pygloo.send(pair[0], AT, 8, INT32, 1)
    pygloo.recv(pair[1], out.ctypes.data, 8, INT32, 0)
    assert np.array_equal(out, np.arange(8))
    other = in_thread(pygloo.barrier, pair[1])
    pygloo.barrier(pair[0])
    other.result()


@pytest.mark.parametrize(
    ("call", "arguments", "cause"),
    [
        ("send", (0, 8, INT32, 1), "null"),
        ("recv", (0, 8, INT32, 1), "null"),
        ("allreduce", (0, AT, 8, INT32), "null"),
        ("allreduce", (AT, 0, 8, INT32), "null"),
        ("reduce", (AT, 0, 8, INT32), "null"),
        ("broadcast", (0, AT, 8, INT32), "null"),
        ("allgather", (AT, 0, 4, INT32), "null"),
        ("gather", (0, AT, 4, INT32), "null"),
        ("scatter", ([AT, 0], AT, 4, INT32), "null"),
        ("reduce_scatter", (0, AT, 8, [4, 4], INT32), "null"),
        ("send", (-1, 8, INT32, 1), "address -0x1"),
        ("send", (AT, 2**62, INT32, 1), "no buffer"),
        ("send", (AT, -1, INT32, 1), "negative"),
        ("send", (AT, 8, INT32, 0), "this very rank"),
        ("recv", (AT, 8, INT32, 0), "this very rank"),
        ("send", (AT, 8, INT32, 2), "2"),
        ("recv", (AT, 8, INT32, -1), "-1"),
        ("send", (AT, 8, INT32, 1, -1), "tag"),
        ("barrier", (-1,), "tag"),
        ("broadcast", (AT, AT, 8, INT32, 2), "root"),
        ("scatter", ([AT], AT, 4, INT32), "each of 2 ranks"),
        ("reduce_scatter", (AT, AT, 8, [4, 3], INT32), "cannot be cut"),
        ("reduce_scatter", (AT, AT, 8, [8], INT32), "1 entries for 2 ranks"),
        ("allreduce", (AT, AT, 8, INT32, pygloo.UNUSED), "UNUSED"),
        ("allreduce", (AT, AT, 8, pygloo.glooFloat32, pygloo.BAND), "float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_raises_and_damages_nothing(pair, call, arguments, cause):
    with pytest.raises(RuntimeError, match=cause):
        getattr(pygloo, call)(pair[0], *arguments)
    assert_still_works(pair)


def test_a_number_is_not_taken_for_a_member_of_an_enumeration(pair):
    pygloo.send(pair[0], AT, 8, INT32, 1)
    for datatype in (2, pygloo.MIN, np.int32):
        with pytest.raises(TypeError, match="glooDataType_t"):
            pygloo.send(pair[0], AT, 8, datatype, 1)
    with pytest.raises(TypeError, match="ReduceOp"):
        pygloo.allreduce(pair[0], AT, AT, 8, INT32, pygloo.RING)
    with pytest.raises(TypeError, match="float"):
        pygloo.send(pair[0], float(AT), 8, INT32, 1)


@pytest.mark.parametrize("count", [8, 1 << 20])
def test_an_overlong_message_raises_and_waits_for_a_larger_buffer(pair, count):
    sent, out = np.arange(count, dtype=np.int32), np.zeros(count, np.int32)
    sending = in_thread(pygloo.send, pair[0], sent.ctypes.data, count, INT32, 1)
    with pytest.raises(RuntimeError, match=rf"shape \({count},\).*shape \({count - 1},\)"):
        pygloo.recv(pair[1], out.ctypes.data, count - 1, INT32, 0)
    assert not out.any()
    pygloo.recv(pair[1], out.ctypes.data, 4 * count, pygloo.glooUint8, 0)
    sending.result()
    assert np.array_equal(out, sent)


@pytest.mark.parametrize("count", [8, 1 << 20])
def test_a_shorter_message_fills_the_start_of_the_buffer(pair, count):
    sent, out = np.arange(count, dtype=np.int32), np.full(2 * count, -1, np.int32)
    sending = in_thread(pygloo.send, pair[0], sent.ctypes.data, count, INT32, 1)
    pygloo.recv(pair[1], out.ctypes.data, out.size, INT32, 0)
    sending.result()
    assert np.array_equal(out, np.concatenate([sent, np.full(count, -1)]))


def test_a_blocked_call_releases_the_gil(pair):
    out = np.zeros(8, np.int32)
    receiving = in_thread(pygloo.recv, pair[1], out.ctypes.data, 8, INT32, 0)
    until_pending(pair[1]._comm, 1)
    pygloo.send(pair[0], AT, 8, INT32, 1)
    receiving.result()
    assert np.array_equal(out, DATA)


def test_a_timeout_can_be_set_after_connecting_and_damages_nothing(pair):
    assert pair[1].getTimeout() == 30_000
    pair[1].setTimeout(20)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.02 s"):
        pygloo.recv(pair[1], AT, 8, INT32, 0)
    with pytest.raises(tw.TimeoutError):
        pygloo.barrier(pair[1], tag=5)
    pair[1].setTimeout(timedelta(minutes=1))
    assert pair[1].getTimeout() == 60_000
    assert_still_works(pair)


@pytest.mark.parametrize(("rank", "missing"), [(0, 1), (1, 0)])
def test_a_peer_that_never_comes_is_named(rank, missing):
    with pytest.raises(RuntimeError, match=f"missing rank {missing}"):
        connect(pygloo, rank, 2, pygloo.rendezvous.HashStore(), milliseconds=100)


def test_a_killed_peer_is_named(pygloo_forker):
    def program(place):
        context = connect(pygloo, place.rank, 2, pygloo.rendezvous.FileStore(place.folder))
        place.meet()
        if place.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        x = np.zeros(8, np.int32)
        with pytest.raises(RuntimeError, match="rank 1 was lost"):
            pygloo.recv(context, x.ctypes.data, 8, INT32, 1)

    pygloo_forker.run(2, program, killed=[1])


def test_dropping_a_context_closes_it_after_its_sends(pair):
    pygloo.send(pair[1], AT, 8, INT32, 0)
    del pair[1]
    out = np.zeros(8, np.int32)
    pygloo.recv(pair[0], out.ctypes.data, 8, INT32, 1)
    assert np.array_equal(out, DATA)
    with pytest.raises(tw.PeerLostError):
        pygloo.recv(pair[0], out.ctypes.data, 8, INT32, 1)


def test_a_context_must_be_connected_once_and_open():
    context = pygloo.rendezvous.Context(rank=0, size=1)
    assert (context.rank, context.size, context.base) == (0, 1, 2)
    assert [context.nextSlot(count) for count in (1, 3, 1)] == [0, 1, 4]
    for call in (context.getDevice, lambda: pygloo.barrier(context)):
        with pytest.raises(RuntimeError, match="connectFullMesh"):
            call()
    store = pygloo.rendezvous.HashStore()
    device = pygloo.transport.tcp.CreateDevice(pygloo.transport.tcp.attr())
    context.connectFullMesh(store, device)
    assert context.getDevice() is device
    with pytest.raises(RuntimeError, match="already connected"):
        context.connectFullMesh(store, device)
    pygloo.barrier(context)
    context.closeConnections()
    with pytest.raises(RuntimeError, match="closed"):
        pygloo.barrier(context)
    with pytest.raises(RuntimeError, match="3 of 2"):
        pygloo.rendezvous.Context(3, 2)


def test_a_device_needs_an_interface_of_this_host():
    attributes = pygloo.transport.tcp.attr()
    attributes.iface = "nowhere0"
    with pytest.raises(RuntimeError, match="matches no interface"):
        pygloo.transport.tcp.CreateDevice(attributes)
    attributes.iface, attributes.ai_family = "lo", socket.AF_INET
    assert pygloo.transport.tcp.CreateDevice(attributes).str() == "tensorwire, addr=[127.0.0.1]"
