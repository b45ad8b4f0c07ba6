"""Routes and cores that are chosen as a job runs change nothing that a program can see."""

import os

import numpy as np
import pytest
from support.ranks import MIB, counter, is_pattern, pattern, ranks

import tensorwire as tw


@pytest.mark.parametrize("blocking", [True, False])
@ranks(2, paths=["shm"])
def test_a_large_message_is_tried_by_both_routes(comm, blocking):
    nbytes, peer = MIB + 13, 1 - comm.rank
    out = np.zeros(nbytes, np.uint8)
    for seed in range(24):
        if blocking and comm.rank == 0:
            comm.send(pattern(nbytes, seed), 1)
        elif blocking:
            comm.recv_into(out, 0)
        else:
            tw.wait_all([comm.irecv_into(out, peer), comm.isend(pattern(nbytes, seed), peer)])
        assert (blocking and comm.rank == 0) or is_pattern(out, nbytes, seed)
    if blocking and comm.rank == 1 and comm._world.links.reached:
        assert counter(comm, "streamed", 0) > 0
        assert counter(comm, "copied_directly", 0) > 0


@ranks(4, paths=["shm"], joins=False)
def test_ranks_that_share_cores_keep_their_affinity(side):
    allowed = set(sorted(os.sched_getaffinity(0))[:2])
    os.sched_setaffinity(0, allowed)
    with side.join() as comm:
        for _ in range(10):
            os.sched_setaffinity(0, {min(allowed)})  # All on one core, so that some must move.
            os.sched_setaffinity(0, allowed)
            for _ in range(200):
                comm.barrier()
            assert os.sched_getaffinity(0) == allowed
