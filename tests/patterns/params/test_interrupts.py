"""Ctrl-C at every place in a client's calls, and in a server's."""

import contextlib
import gc
import signal

import numpy as np
import pytest
from support.children import wait_until
from support.interrupts import every_interrupt
from support.ranks import BRIEF, LARGE, PATHS, ctrl_c_during, is_pattern, pattern, ranks
from support.services import clients, key_on

import tensorwire as tw
from tensorwire import codecs, params

A, B, BIG = key_on(0, 2), key_on(1, 2), key_on(1, 2, "big")


def values():
    return {"values": {A: 0, B: 0, BIG: pattern(LARGE)}}


def is_ours(frame):
    file = frame.f_code.co_filename
    return "tensorwire/params" in file or file.endswith("codecs/_feedback.py")


def nothing_lies_around(comm, client):
    def is_tidy():
        client.get(A)
        return comm._unmatched()[1] == comm._pending()[1] == 0

    wait_until(is_tidy)


@clients(1, servers=2, make=values, paths=PATHS)
def test_an_interrupted_write_is_applied_once_or_not_at_all(comm, client):
    for write in (lambda: client.add(B), lambda: client.store_many({A: 1, B: 1}, "accumulate")):
        client.store_many({A: 0, B: 0})
        before = 0
        for interrupt in every_interrupt():
            with interrupt:
                write()
            now, other = client.get(B), client.get(A)
            assert now - before in ((0, 1) if interrupt.fired else (1,)), interrupt
            assert other in (0, now), interrupt
            before = now
        assert client.get(B) == before
    nothing_lies_around(comm, client)
    assert client.store_many({A: "another", B: "shape"}) == 2


@clients(1, servers=2, make=values, paths=PATHS)
def test_an_interrupted_read_or_wait_leaves_nothing_behind(comm, client):
    out, small = np.empty(LARGE, np.uint8), np.empty(3)
    client.store("small", np.ones(3))
    for call in (
        lambda: client.get(BIG, out),
        lambda: client.get_many([A, BIG]),
        lambda: client.get("small", small, codec=codecs.Cast()),
        client.barrier,
    ):
        for interrupt in every_interrupt():
            with interrupt:
                call()
            assert client.get_many([A, B]) == {A: 0, B: 0}, interrupt
    assert is_pattern(out, LARGE) and small.tolist() == [1, 1, 1]
    wait_until(lambda: client.get(A) or comm._unmatched()[1] == 0)


@clients(1, servers=2, make=values)
def test_an_interrupt_in_a_call_that_is_failing_anyway(comm, client):
    for interrupt in every_interrupt():
        with interrupt, contextlib.suppress(TypeError):
            client.store_many({A: 1, BIG: "text"}, "accumulate")
        assert client.swap(A, "another shape") == 0, interrupt
        client.store(A, 0)


@pytest.mark.parametrize("call", ["store", "store_many", "push_rows"])
@ranks(3, paths=["shm", "tcp"])
def test_error_feedback_counts_an_interrupted_update_exactly_if_the_servers_do(comm, call):
    if comm.rank < 2:
        zeros = np.zeros((1, 3))
        return params.Server(comm, {A: zeros, B: zeros}, servers=[0, 1]).serve()
    with params.Client(comm, [0, 1], codec=codecs.TopK(k=1)) as client:
        update = {
            "store": lambda x: client.store(B, x, "accumulate"),
            "store_many": lambda x: client.store_many({A: x, B: x}, "accumulate"),
            "push_rows": lambda x: client.push_rows(B, [0], x),
        }[call]
        for interrupt in every_interrupt(counted=is_ours):
            update(np.array([[8.0, 1, 0]]))
            with interrupt:
                update(np.array([[0.0, 2, 2]]))
            update(np.zeros((1, 3)))
            total = client.swap(B, np.zeros((1, 3))).tolist()
            assert total == [[8, 3, 2]] or (interrupt.fired and total == [[8, 1, 0]]), interrupt


@ranks(3)
def test_error_feedback_counts_an_update_that_timed_out_and_was_applied(comm):
    if comm.rank < 2:
        return params.Server(comm, {B: np.zeros(2)}, servers=[0, 1]).serve()
    with params.Client(comm, [0, 1], codec=codecs.TopK(k=1)) as client:
        client.store(B, np.array([8.0, 1]), "accumulate")
        with comm.side.stopped(1):
            with pytest.raises(tw.TimeoutError):
                client.store(B, np.zeros(2), "accumulate", timeout=BRIEF)
            client.store(A, np.ones(2), "accumulate")
        client.store(B, np.zeros(2), "accumulate")
        assert client.get(B).tolist() == [8, 1]


@pytest.mark.parametrize("call", ["close", "join"])
@ranks(2, paths=["shm", "tcp"])
def test_an_interrupted_goodbye_can_be_finished(comm, call):
    if comm.rank == 0:
        while comm.side.hear(1):
            params.Server(comm).serve()
            comm.side.tell(1)
        return
    for interrupt in every_interrupt():
        comm.side.tell(0, True)
        client = params.Client(comm)
        with interrupt:
            getattr(client, call)()
        client.close()
        comm.side.hear(0)
    comm.side.tell(0, False)


@ranks(2)
def test_an_interrupted_server_holds_whole_updates_and_goes_on(comm):
    ones = {A: np.ones(2), B: np.ones(2)}
    if comm.rank == 1:
        with params.Client(comm) as client:
            count = 0
            while not comm.side.has_word(0):
                client.store_many(ones, "accumulate")
                count += 1
                assert client.get(B)[0] == count
        return
    server = params.Server(comm, {A: np.zeros(2), B: np.zeros(2)})
    handler = signal.getsignal(signal.SIGINT)

    for number, interrupt in enumerate(every_interrupt(counted=is_ours)):
        with interrupt:
            server.serve()
        assert interrupt.caught and signal.getsignal(signal.SIGINT) is handler
        assert server.values[A][0] == server.values[B][0], interrupt
        if number > 150 and server.values[A][0] > 100:
            break
    server.save(comm.side.folder / "file")
    comm.side.tell(1)
    server.serve()


@ranks(2)
def test_dropping_an_interrupted_server_tells_its_clients(comm):
    if comm.rank == 0:
        ctrl_c_during(lambda: params.Server(comm).serve())
        gc.collect()  # The traceback that pytest has kept.
        comm.side.tell(1)
    else:
        comm.side.hear(0)
        with pytest.raises(tw.PeerLostError):
            params.Client(comm).get("key")


@ranks(1, paths=["shm"])
def test_an_interrupted_load_or_save_is_whole(comm):
    folder = comm.side.folder / "saves"
    folder.mkdir()
    old, new = {"a": 1, "b": 1}, {"a": 2, "c": 2}
    params.Server(comm, new).save(folder / "new")

    for interrupt in every_interrupt(counted=is_ours):
        server = params.Server(comm, old)
        with interrupt:
            server.load(folder / "new")
        assert server.values in (old, new), interrupt
    for interrupt in every_interrupt(counted=is_ours):
        with interrupt:
            server.save(folder / "new")
        server.load(folder / "new")
        assert server.values == new
    assert [path.name for path in folder.iterdir()] == ["new"]
