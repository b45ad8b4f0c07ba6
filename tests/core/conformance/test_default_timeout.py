"""`comm.timeout`: what a call waits when it is given no `timeout`."""

import math

import numpy as np
import pytest
from support.children import DEADLINE
from support.ranks import BRIEF, LARGE, NO_BUDGET, in_thread, pattern, ranks, until_pending

import tensorwire as tw


@ranks(2, env=NO_BUDGET)
def test_every_later_call_uses_it(comm):
    if comm.rank == 1:
        return
    request = comm.irecv(1, tag=1)
    comm.timeout = BRIEF
    for call in (
        lambda: comm.recv(1),
        lambda: comm.send(pattern(LARGE), 1),
        request.wait,
        lambda: tw.wait_any([request]),
        lambda: comm.group([0, 1]).recv(1),
    ):
        with pytest.raises(tw.TimeoutError, match=f"after {BRIEF} s"):
            call()
    with pytest.raises(tw.TimeoutError, match="barrier"):
        comm.barrier()
    comm.isend(pattern(LARGE), 1)
    with pytest.warns(RuntimeWarning, match=f"closed after {BRIEF} s"):
        comm.close()


@ranks(1, paths=["shm"])
def test_waiting_calls_and_earlier_groups_keep_theirs(comm):
    group, waiting = comm.group([0]), in_thread(comm.recv, 0)
    until_pending(comm, 1)
    comm.timeout = 0
    with pytest.raises(tw.TimeoutError):
        comm.recv(0, tag=1, timeout=10 * BRIEF)
    comm.send("late", 0)
    assert waiting.result() == "late" and group.timeout == DEADLINE
    group.timeout = 5
    assert comm.timeout == 0


@ranks(1, paths=["shm"])
def test_it_reads_back_and_refuses_what_init_does(comm):
    for given, kept in (None, None), (math.inf, None), (1e12, 1e12), (np.int8(3), 3), (0.1, 0.1):
        comm.timeout = given
        assert comm.timeout == kept
    for error, bad in (ValueError, -1), (ValueError, math.nan), (TypeError, "1"), (TypeError, True):
        with pytest.raises(error, match="timeout must be"):
            comm.timeout = bad
    with pytest.raises(AttributeError):
        del comm.timeout
    assert comm.timeout == 0.1
