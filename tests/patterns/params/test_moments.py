"""Calls that span servers take effect at one moment, though the servers hear of them in turn."""

import numpy as np
import pytest
import safetensors.numpy
from support.ranks import BRIEF, PATHS, in_thread, ranks
from support.services import clients, key_on

import tensorwire as tw
from tensorwire import params

A, B, NEW_A, NEW_B = (key_on(rank, 2, prefix) for prefix in ("key", "new") for rank in (0, 1))


def serve_with_a_late_first_word(comm):
    """The lead carries out a call, and the other server hears of it only with the next word."""
    server = params.Server(comm, {A: np.zeros(1), B: np.zeros(1)}, servers=[0, 1])
    tell, words = server._serving._tell, []

    def late(*word):
        words.append(word)
        if len(words) == 1:
            return comm.side.tell(3)
        if len(words) == 2:
            tell(*words[0])
        tell(*word)

    if comm.rank == 0:
        server._serving._tell = late
    server.serve()


@pytest.mark.parametrize("read", ["listed", "all", "keys", "save"])
@ranks(4)
def test_a_read_does_not_see_a_later_write_without_an_earlier_one(comm, read):
    if comm.rank < 2:
        return serve_with_a_late_first_word(comm)
    with params.Client(comm, [0, 1]) as client:
        if comm.rank == 3:
            comm.side.hear(0)
            for key in (A, B) if read == "listed" else (NEW_A, NEW_B):
                client.store(key, np.ones(1))
        elif read == "keys":
            assert client.keys() == sorted([A, B])
        elif read == "save":
            client.save(comm.side.folder / "file")
            assert safetensors.numpy.load_file(comm.side.folder / "file") == {A: 0, B: 0}
        else:
            assert client.get_many([A, B] if read == "listed" else None) == {A: 0, B: 0}


@pytest.mark.parametrize("then", ["get", "rows", "add", "many", "reshape"])
@ranks(4, paths=["shm", "tcp"])
def test_who_has_seen_half_a_write_sees_the_other_half(comm, then):
    if comm.rank < 2:
        return serve_with_a_late_first_word(comm)
    with params.Client(comm, [0, 1]) as client:
        if comm.rank == 2:
            return client.store_many(dict.fromkeys([A, B, NEW_A, NEW_B], np.ones(1)))
        comm.side.hear(0)
        assert client.get(A) == 1
        if then == "get":
            assert client.get(B) == 1
        elif then == "rows":
            assert client.pull_rows(B, [0]) == 1
        elif then == "add":
            assert client.add(B, np.ones(1)) == 2
        elif then == "many":
            assert client.get_many([NEW_A, NEW_B]) == {NEW_A: 1, NEW_B: 1}
        else:
            assert client.store_many({A: "text", B: "text"}) == 2


@clients(3, servers=3, paths=PATHS)
def test_readers_and_writers_at_full_speed(comm, client):
    keys = [key_on(rank, 3) for rank in range(3)]
    if comm.rank == 3:
        client.store_many(dict.fromkeys(keys, 0))
    client.barrier()

    def work():
        for _ in range(40):
            if comm.rank == 3:
                for key in keys:
                    client.add(key)
            elif comm.rank == 4:
                client.store_many(dict.fromkeys(keys, 1000), "accumulate")
            first, second, third = client.get_many(keys).values()
            assert third <= second <= first <= third + 2
            seen = [client.get(key) // 1000 for key in keys]
            assert seen == sorted(seen)

    for thread in [in_thread(work) for _ in range(2)]:
        thread.result()


@clients(2, servers=2, make=lambda: {"values": {A: 0, B: 0}}, paths=PATHS)
def test_a_reader_that_is_stopped_halfway_holds_up_no_writer(comm, client):
    if comm.rank == 2:
        send = client._calls._send

        def stopping(request, *rest):
            if request[0] == params._protocol.COMMIT:
                comm.side.tell(3)
                comm.side.hear(3)
            send(request, *rest)

        client._calls._send = stopping
        assert client.get_many() == {A: 1, B: 1}
    else:
        comm.side.hear(2)
        with comm.side.stopped(2):
            assert client.add(B) == client.add(A) == 1
            with comm.side.stopped(0):
                assert client.get(B) == 1
                with pytest.raises(tw.TimeoutError):
                    client.add(B, timeout=BRIEF)  # It is withdrawn, since it has not begun.
                assert client.get(B) == 1
        comm.side.tell(2)


@clients(2, servers=2, make=lambda: {"values": {A: 0, B: 0}})
def test_a_thread_in_a_barrier_does_not_hold_up_the_others(comm, client):
    if comm.rank == 2:
        waiting = in_thread(client.barrier)
        for number in range(20):
            client.store_many({A: number, B: number})
            assert client.get_many() == {A: number, B: number}
        comm.side.tell(3)
        waiting.result()
    else:
        comm.side.hear(2)
        client.barrier()
