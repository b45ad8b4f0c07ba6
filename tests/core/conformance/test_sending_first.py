"""Promise 3: sending first does not deadlock, and cannot exhaust the receiver."""

import asyncio

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, KIB, LARGE, MIB, NO_BUDGET, counter, is_pattern, pattern, ranks

import tensorwire as tw

BUDGET = {"TENSORWIRE_BUDGET": " 8 MiB "}


@ranks(2, env=NO_BUDGET)
def test_small_messages_are_buffered_even_for_a_stopped_rank(comm):
    comm.side.meet()
    if comm.rank == 0:
        with comm.side.stopped(1):
            for seed in range(500):
                comm.send(pattern(KIB, seed), 1, timeout=0)
    else:
        assert all(is_pattern(comm.recv(), KIB, seed) for seed in range(500))


@pytest.mark.parametrize(("count", "nbytes"), [(1, 48 * MIB), (30, LARGE), (10_000, KIB)])
@ranks(3)
def test_a_ring_in_which_everybody_sends_first(comm, count, nbytes):
    array = pattern(nbytes, comm.rank)
    for _ in range(count):
        comm.send(array, (comm.rank + 1) % 3)
    expected = pattern(nbytes, (comm.rank - 1) % 3)
    assert all(np.array_equal(comm.recv(), expected) for _ in range(count))
    assert comm._traffic()[1] == 0


async def awaited(request):
    return await request


BLOCKING_CALLS = {
    "recv": lambda comm: comm.recv(0, 1),
    "recv_into": lambda comm: comm.recv_into(np.zeros(1), 0, 1),
    "probe": lambda comm: comm.probe(0, 1, timeout=None),
    "wait": lambda comm: comm.irecv(0, 1).wait(),
    "wait_any": lambda comm: tw.wait_any([comm.irecv(0, 1)]),
    "await": lambda comm: asyncio.run(awaited(comm.irecv(0, 1))),
}


@ranks(2)
def test_any_blocked_call_takes_in_what_is_offered(comm):
    group = comm.group([0, 1])
    for name, block in BLOCKING_CALLS.items():
        for where in (comm, group):
            if comm.rank == 0:
                comm.send(pattern(LARGE), 1)
                where.send(np.ones(1), 1, 1)
            else:
                block(where)
                assert is_pattern(comm.recv(), LARGE), name
                if name == "probe":
                    where.recv(0, 1)
    if comm.rank == 0:
        comm.send(pattern(LARGE), 1)
    comm.barrier()
    assert comm.rank == 0 or is_pattern(comm.recv(), LARGE)


@ranks(2, env=BUDGET)
def test_the_budget_is_shared_with_groups_and_comes_back(comm):
    targets = [comm, comm.group([0, 1])] * 6
    nbytes = 2 * MIB - KIB  # Four of them fit.
    if comm.rank == 0:
        sends = [to.isend(pattern(nbytes, seed), 1) for seed, to in enumerate(targets)]
        for expected in (4, 10):
            wait_until(lambda n=expected: sum(send.done() for send in sends) >= n)
            with pytest.raises(tw.TimeoutError):
                tw.wait_any([send for send in sends if not send.done()], timeout=5 * BRIEF)
            assert sum(send.done() for send in sends) == expected
            comm.send(None, 1, 1)
            comm.side.tell(1)
        tw.wait_all(sends)
        return
    for seeds in (range(6), range(6, 12)):
        comm.recv(0, 1)
        comm.side.hear(0)
        assert 7 * MIB < comm._traffic()[1] <= 8 * MIB
        assert all(is_pattern(targets[seed].recv(), nbytes, seed) for seed in seeds)


@ranks(2, env=BUDGET)
def test_what_exceeds_the_budget_waits_for_its_receive(comm):
    if comm.rank == 0:
        request = comm.isend(pattern(8 * MIB + 1), 1)
        comm.send(pattern(LARGE), 1, 2)  # It is not held up by the one that does not fit.
        with pytest.raises(tw.TimeoutError):
            request.wait(5 * BRIEF)
        comm.send(None, 1, 1)
        request.wait()
    else:
        comm.recv(0, 1)
        assert is_pattern(comm.recv(0), 8 * MIB + 1) and is_pattern(comm.recv(0, 2), LARGE)
        assert counter(comm, "taken_in", 0) == 1


@pytest.mark.parametrize("nbytes", [0, 4 * KIB])
@ranks(2, env={"TENSORWIRE_BUDGET": "1MiB"})
def test_a_flood_of_small_messages_is_held_back(comm, nbytes):
    if comm.rank == 0:
        array, sent = pattern(nbytes), 0
        with pytest.raises(tw.TimeoutError):
            while sent * (nbytes + 64) < 4 * MIB:
                comm.send((sent, array), 1, timeout=5 * BRIEF)
                sent += 1
        comm.send(sent, 1, 1)
    else:
        assert [comm.recv()[0] for _ in range(comm.recv(0, 1))][:100] == [*range(100)]
        assert comm.probe() is None


@ranks(2, paths=["shm"])
def test_the_budget_is_256_mebibytes_by_default(comm):
    if comm.rank == 0:
        zeros = np.zeros(256 * MIB + 1, np.uint8)
        with pytest.raises(tw.TimeoutError):
            comm.send(zeros, 1, timeout=5 * BRIEF)
        comm.send(zeros[: 255 * MIB], 1)
        comm.send(None, 1, 1)
    else:
        comm.recv(0, 1)
        assert comm.recv().nbytes == 255 * MIB
