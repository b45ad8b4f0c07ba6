"""After a disagreement, a death, a timeout or Ctrl-C, each member is right or raises."""

import os
import signal
import threading

import numpy as np
import pytest
from support.forker import interrupt_when_blocked

import tensorwire as tw

LARGE = 1 << 18

# What most ranks call, and what one calls instead.
DISAGREEMENTS = {
    "size": (lambda c: c.all_reduce(np.ones(4)), lambda c: c.all_reduce(np.ones(5))),
    "algorithm": (lambda c: c.all_reduce(np.ones(4)), lambda c: c.all_reduce(np.ones(LARGE))),
    "large": (lambda c: c.all_reduce(np.ones(LARGE)), lambda c: c.all_reduce(np.ones(2 * LARGE))),
    "empty": (lambda c: c.all_reduce(np.ones(4)), lambda c: c.all_reduce(np.ones(0))),
    "dtype": (lambda c: c.all_reduce(np.ones(4, "f4")), lambda c: c.all_reduce(np.ones(4, "i4"))),
    "op": (lambda c: c.all_reduce(np.ones(4)), lambda c: c.all_reduce(np.ones(4), "max")),
    "call": (lambda c: c.barrier(), lambda c: c.all_gather(1)),
    "all receive": (lambda c: c.broadcast(1, c.size - 1), lambda c: c.broadcast(1, 0)),
    "no parts": (lambda c: c.reduce_scatter(np.ones(9)), lambda c: c.reduce_scatter(np.ones(0))),
    "all empty": (
        lambda c: c.reduce_scatter(np.ones(0, "f4")),
        lambda c: c.reduce_scatter(np.ones(0, "i4")),
    ),
    "rows": (
        lambda c: c.reduce_scatter(np.ones((2, 3))),
        lambda c: c.reduce_scatter(np.ones((3, 2))),
    ),
    "tree": (
        lambda c: c.broadcast_into({"a": np.ones(2)}),
        lambda c: c.broadcast_into({"b": np.ones(2)}),
    ),
}


def still_usable(comm, members):
    """Later collectives raise, but messages and new groups work."""
    with pytest.raises(tw.Error):
        comm.barrier()
    place = members.index(comm.rank)
    after, before = members[(place + 1) % len(members)], members[place - 1]
    assert comm.sendrecv(comm.rank, after, before) == before
    assert comm.group(members).all_gather(comm.rank) == members


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_a_disagreement_is_raised_on_every_rank(run_comm, kind, size):
    def check(comm):
        with pytest.raises(tw.MismatchError):
            DISAGREEMENTS[kind][comm.rank == size - 1](comm)
            comm.barrier()  # a rank whose part went well learns of it here
        still_usable(comm, list(range(size)))

    run_comm(size, check)


def test_a_mismatch_quotes_both_sides(run_comm):
    def check(comm):
        with pytest.raises(tw.MismatchError) as caught:
            comm.all_reduce(np.ones(4 + comm.rank, ["f4", "f2"][comm.rank]))
        return str(caught.value)

    assert all("float32[4]" in text and "float16[5]" in text for text in run_comm(2, check))


@pytest.mark.parametrize("count", [4, LARGE])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_death_is_named_by_every_survivor(run_comm, size, count):
    def check(comm):
        comm.meet()
        if comm.rank == 1:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(tw.PeerLostError) as caught:
            while True:
                assert (comm.all_reduce(np.ones(count)) == size).all()
        assert caught.value.rank == 1
        still_usable(comm, [rank for rank in range(size) if rank != 1])

    run_comm(size, check, killed=[1])


def test_one_ranks_timeout_frees_the_others(run_comm):
    def check(comm):
        if comm.rank == 0:
            with pytest.raises(tw.TimeoutError, match="all_reduce"):
                comm.all_reduce(np.ones(LARGE), timeout=0.1)
        elif comm.rank == 1:
            with pytest.raises(tw.Error):
                comm.all_reduce(np.ones(LARGE), timeout=None)
        comm.meet()
        still_usable(comm, [0, 1, 2])

    run_comm(3, check)


def test_ctrl_c_ends_a_collective(run_comm):
    def check(comm):
        if comm.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                interrupt_when_blocked()
                comm.barrier(timeout=None)
        comm.meet()
        if comm.rank == 1:
            with pytest.raises(tw.Error):
                comm.barrier()  # rank 0 did arrive, so this one may pass
                comm.barrier()
        still_usable(comm, [0, 1])

    run_comm(2, check)


def test_a_wait_that_runs_out_leaves_the_collective_running(run_comm):
    def check(comm):
        if comm.rank == 0:
            request = comm.iall_reduce(np.ones(LARGE))
            with pytest.raises(tw.TimeoutError):
                request.wait(timeout=0.05)
        comm.meet()
        total = request.wait() if comm.rank == 0 else comm.all_reduce(np.ones(LARGE))
        assert (total == 2).all()

    run_comm(2, check)


def test_a_failure_in_a_group_spares_its_parent(run_comm):
    def check(comm):
        with pytest.raises(tw.MismatchError):
            comm.group([0, 1]).all_reduce(np.ones(comm.rank + 1))
        assert comm.all_gather(comm.rank) == [0, 1]

    run_comm(2, check)
