"""Servers and clients that run out of memory."""

import contextlib
from collections import deque

import numpy as np
import psutil
import pytest
from support.children import wait_until
from support.ranks import KIB, MIB, PATHS, ranks
from support.services import clients, key_on

from tensorwire import params
from tensorwire.params import _memory

A, B = key_on(0, 2), key_on(1, 2)
# Memory that is only kept for reuse would blur the limits.
EXACT = {"TENSORWIRE_RECYCLE_LIMIT": "0"}


@contextlib.contextmanager
def room_for(nbytes, pid=None):
    process = psutil.Process(pid)
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + nbytes, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)


@clients(2, servers=2, make=lambda: {"values": {A: 0, B: 0}}, paths=PATHS, env=EXACT)
def test_a_request_that_the_server_has_no_memory_for_is_refused(comm, client):
    client.get_many()
    client.barrier()
    if comm.rank == 3:
        count = 0
        while not comm.side.has_word(2, 0.01):
            count += 1
            assert client.add(key_on(1, 2, "count")) == count
        return
    huge = np.zeros(400 * MIB, np.uint8)
    with room_for(100 * MIB, comm.side.pids[1]):
        for call in (
            lambda: client.store(B, huge, timeout=None),
            lambda: client.store_many({A: 1, B: huge}),
            lambda: client.store(B, bytes(90 * MIB)),  # It arrives, and cannot be copied.
        ):
            with pytest.raises(MemoryError, match="server has no memory"):
                call()
            assert client.get_many([A, B]) == {A: 0, B: 0}
        client.store(B, huge[:MIB])
    assert client.get(B).size == MIB
    comm.side.tell(3)


@clients(1, paths=PATHS, env=EXACT)
def test_a_server_that_is_full_can_be_read_and_emptied(comm, client):
    client.store("count", 0)
    piece, stored = np.ones(120 * KIB, np.uint8), 0
    with room_for(10 * MIB, comm.side.pids[0]):
        with pytest.raises(MemoryError):
            while True:
                client.store(f"{stored}", piece)
                stored += 1
        assert client.add("count") == 1 and client.get("0").all()
        assert len(client.keys()) == stored + 1
        for number in range(stored):
            client.delete(f"{number}")
        client.store("again", piece[:KIB])


@clients(1, servers=2, paths=PATHS, env=EXACT)
def test_a_client_with_no_memory_for_an_answer_goes_on_and_pins_nothing(comm, client):
    client.store_many({A: 1, B: np.zeros(100 * MIB, np.uint8)})
    with room_for(20 * MIB):
        for call in (lambda: client.get(B), client.get_many):
            with pytest.raises(MemoryError, match="no memory for the answer"):
                call()
            assert client.get(A) == 1
        wait_until(lambda: client.get(A) and comm._unmatched()[1] == 0)
        with room_for(20 * MIB, comm.side.pids[1]):  # A value that is still being sent is copied.
            client.push_rows(B, [0], np.ones(1, np.uint8))
    assert client.get(B)[0] == 1


@pytest.mark.parametrize("short", [0, 1])
@ranks(3, paths=["shm"])
def test_a_shortage_after_the_commit_leaves_no_update_half_applied(comm, short):
    if comm.rank < 2:
        server = params.Server(comm, {A: np.zeros(1), B: np.zeros(1)}, servers=[0, 1])
        table = server._shard.table
        reclaim, calls = table.reclaim, iter(range(1000))

        def failing(key):
            if comm.rank == short and next(calls) == 1:
                raise MemoryError
            return reclaim(key)

        table.reclaim = failing
        return server.serve()
    with params.Client(comm, [0, 1]) as client:
        with pytest.raises(MemoryError) if short == 0 else contextlib.nullcontext():
            client.store_many({A: np.ones(1), B: np.ones(1)}, "accumulate")
        assert client.get_many() == {A: short, B: short}


@ranks(2, forker="training_forker", paths=["shm"], env=EXACT)
def test_a_step_that_would_run_out_of_memory_is_refused(comm):
    import torch

    torch.set_num_threads(1)
    sizes = {"small": 4, "large": 10 * MIB}
    if comm.rank == 0:
        weights = {key: torch.nn.Parameter(torch.zeros(size)) for key, size in sizes.items()}
        optimizer = torch.optim.Adam(weights.values())
        return params.Server(comm, weights, optimizer=optimizer).serve()
    gradients = {key: torch.ones(size) for key, size in sizes.items()}
    with params.Client(comm) as client:
        client.keys()
        with room_for(80 * MIB, comm.side.pids[0]):
            with pytest.raises(MemoryError, match="had no effect"):
                client.push(gradients)
            assert not client.get("small").any()
        assert client.push(gradients) == 1


@ranks(1, paths=["shm"], env=EXACT)
def test_a_file_that_there_is_no_memory_for_is_not_loaded(comm):
    path, server = comm.side.folder / "file", params.Server(comm, {"old": 1})
    params.Server(comm, {"w": np.zeros(40 * MIB, np.uint8)}).save(path)
    for room in (20, 60, 100):  # Too little to map it, to read it, and to copy it.
        with room_for(room * MIB), pytest.raises(MemoryError):
            server.load(path)
    assert server.values == {"old": 1}


@ranks(2, paths=["shm"])
def test_a_server_with_no_memory_to_list_its_receive_loses_no_request(comm):
    class FailsEveryOtherTime(dict):
        insertions = 0

        def __setitem__(self, key, value):
            self.insertions += 1
            if self.insertions % 2:
                raise MemoryError
            super().__setitem__(key, value)

    if comm.rank == 0:
        server = params.Server(comm, {"count": 0})
        server._serving._listener._listening = listening = FailsEveryOtherTime()
        server.serve()
        assert listening.insertions > 10
    else:
        with params.Client(comm) as client:
            assert [client.add("count") for _ in range(5)] == [1, 2, 3, 4, 5]


@ranks(2, paths=["shm"])
def test_a_server_with_no_memory_to_note_whom_to_hear_next_goes_on(comm):
    class FailsEveryOtherTime(deque):
        appends = 0

        def append(self, rank):
            self.appends += 1
            if self.appends % 2:
                raise MemoryError
            super().append(rank)

    if comm.rank == 0:
        server = params.Server(comm, {"count": 0})
        listener = server._serving._listener
        listener._unheard = unheard = FailsEveryOtherTime(listener._unheard)
        server.serve()
        assert unheard.appends > 10
    else:
        with params.Client(comm) as client:
            assert [client.add("count") for _ in range(5)] == [1, 2, 3, 4, 5]


def test_a_shortage_that_does_not_pass_ends_the_retries(monkeypatch):
    monkeypatch.setattr(_memory, "RETRY_SECONDS", 0)
    reserve, tries = _memory.Reserve(), []

    def fail():
        tries.append(reserve.mapping)
        raise MemoryError

    with pytest.raises(MemoryError):
        reserve.retry(fail)
    assert tries[0] is not None and tries[1:] == [None] * 250
