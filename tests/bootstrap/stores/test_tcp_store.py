"""Our TCP store: who may use it, and what its port and its decoder withstand."""

import contextlib
import json
import random
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.children import DEADLINE, free_port
from support.meshes import finish, in_thread, join_and_greet, start

import tensorwire as tw
from tensorwire._bootstrap import store_worker
from tensorwire._bootstrap.net import handshake
from tensorwire._bootstrap.net.connection import MESSAGE_LIMIT
from tensorwire._bootstrap.net.dial import dial
from tensorwire._bootstrap.net.loop import Loop
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire.stores import TCPStore, _served

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)
FUZZ = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@pytest.fixture
def server():
    with TCPStore("127.0.0.1", 0, serve=True) as server:
        server.set("kept", b"value")
        yield server


def still_serves(server):
    with TCPStore("127.0.0.1", server.port) as client:
        return client.get("kept") == b"value"


def test_the_server_outlasts_a_shortage(server, monkeypatch):
    value_of, failures = _served._value_of, [MemoryError]

    def fail_at_the_first_request(message):
        if failures:
            raise failures.pop()
        return value_of(message)

    monkeypatch.setattr(_served, "_value_of", fail_at_the_first_request)
    with TCPStore("127.0.0.1", server.port, timeout=DEADLINE) as client:
        assert client.get("kept") == b"value"
    assert not failures


def wait_for_hang_up(sock):
    sock.settimeout(DEADLINE)
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := sock.recv(4096):
            received += piece
    return received


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
@pytest.mark.parametrize("rank", [0, 1])
def test_without_a_secret_it_serves_loopback_only(host, rank):
    with pytest.raises(tw.Error, match=r"loopback only.*TENSORWIRE_SECRET"):
        join_and_greet(rank, 2, f"tcp://{host}:{free_port()}")


@pytest.mark.parametrize("theirs", ["wrong-secret", ""])
def test_another_secret_is_refused(monkeypatch, theirs):
    monkeypatch.setenv("TENSORWIRE_SECRET", "right-secret")
    with TCPStore("127.0.0.1", 0, serve=True) as server:
        server.set("kept", b"value")
        monkeypatch.setenv("TENSORWIRE_SECRET", theirs)
        with pytest.raises(tw.Error, match="TENSORWIRE_SECRET") as caught:
            TCPStore("127.0.0.1", server.port).set("kept", b"changed")
        assert "-secret" not in str(caught.value)
        monkeypatch.setenv("TENSORWIRE_SECRET", "  right-secret\n")
        assert still_serves(server)


def test_junk_and_silence_are_dropped(server, monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE_S", 0.1)
    junk = random.Random(0).randbytes(4096)
    for data in (b"", b"tw", b"GET / HTTP/1.1\r\n\r\n", junk, b"twcall" + junk):
        with socket.create_connection(("127.0.0.1", server.port)) as sock:
            sock.sendall(data)
            assert b"value" not in wait_for_hang_up(sock)
    monkeypatch.undo()
    assert still_serves(server)


def test_silent_callers_neither_delay_nor_crowd_out_a_member(monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE_S", 3600)
    monkeypatch.setattr(handshake.descriptors, "limit", lambda: 64)
    with TCPStore("127.0.0.1", 0, serve=True) as server, contextlib.ExitStack() as stack:
        server.set("kept", b"value")
        address = ("127.0.0.1", server.port)
        silent = [stack.enter_context(socket.create_connection(address)) for _ in range(100)]
        assert still_serves(server)
        assert wait_for_hang_up(silent[0]) == b""


def framed(data):
    return len(data).to_bytes(4) + data


def test_a_member_that_sends_nonsense_harms_nobody(server):
    requests = st.fixed_dictionaries({}, optional={"key": st.just("k") | JSON, "value": JSON})
    awkward = [framed(b"[" * 100_000), framed(b"1" * 10_000), (MESSAGE_LIMIT + 1).to_bytes(4)]

    @FUZZ
    @given(
        st.binary()
        | st.binary().map(framed)
        | st.sampled_from(awkward)
        | (requests | JSON).map(lambda value: framed(json.dumps(value).encode()))
    )
    def send(data):
        loop = Loop()
        calling = dial(loop, handshake.Authenticator("store", b""), [("127.0.0.1", server.port)])
        with loop.run(calling, time.monotonic() + DEADLINE).socket as sock:
            sock.setblocking(True)
            with contextlib.suppress(OSError):
                sock.sendall(data)
                sock.shutdown(socket.SHUT_WR)
            wait_for_hang_up(sock)

    send()
    assert still_serves(server)


@FUZZ
@given(
    st.sampled_from(["id", "tcp_only", "loopback", "network", "secret"]),
    JSON | st.lists(st.tuples(st.sampled_from(["::1", "a.name", "1.2"]), JSON)),
)
def test_a_damaged_entry_is_ignored_or_holds_only_plain_addresses(field, value):
    address = PeerAddress.from_entry(
        json.dumps(PeerAddress().to_message() | {field: value}).encode()
    )
    if address:
        assert len(bytes.fromhex(address.id)) == 16
        assert all(host == "::1" and 0 < port < 65536 for host, port in address.network)


def test_an_overlong_value_is_refused(server):
    with pytest.raises(ValueError, match="values of up to"):
        server.set("key", bytes(9 << 20))


def test_a_client_waits_for_its_server():
    port = free_port()
    with TCPStore("127.0.0.1", port) as client:
        setting = in_thread(client.set, "key", b"early")
        with TCPStore("127.0.0.1", port, serve=True) as server:
            setting.result(DEADLINE)
            assert server.get("key") == b"early"
    with pytest.raises(tw.Error, match="is closed"):
        client.get("key")


def test_a_port_that_another_program_holds_is_named(monkeypatch):
    monkeypatch.setattr(store_worker, "REFUSAL_GRACE_S", 0.05)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        port = other.getsockname()[1]
        with pytest.raises(tw.Error, match=f"{port}: the address is already in use"):
            join_and_greet(0, 2, f"tcp://127.0.0.1:{port}")


def test_communicators_share_a_port():
    url = f"tcp://127.0.0.1:{free_port()}"
    meshes = finish([start(rank, 2, url, name=name) for rank in (0, 1) for name in "abcd"])
    assert len({mesh["job"] for mesh in meshes}) == 4
