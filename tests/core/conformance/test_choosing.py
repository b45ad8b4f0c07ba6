"""Routes and cores that are chosen as a job runs change nothing that a program can see."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.children import DEADLINE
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


def test_an_affinity_that_is_set_while_a_rank_moves_is_kept(tmp_path):
    allowed = set(sorted(os.sched_getaffinity(0))[:2])
    if len(allowed) < 2 or not shutil.which("gcc"):
        pytest.skip("needs two cores and gcc")
    source, built = Path(__file__).parents[2] / "support/pin_midway.c", str(tmp_path / "pin.so")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", built], check=True, timeout=DEADLINE)

    def check():
        sum_of_cores, pinned_to = (
            ctypes.c_int.in_dll(ctypes.CDLL(built), name) for name in ("sum_of_cores", "pinned_to")
        )
        os.sched_setaffinity(0, allowed)
        with tw.init() as comm:
            for _ in range(20):
                sum_of_cores.value = pinned_to.value = -1
                os.sched_setaffinity(0, {min(allowed)})
                os.sched_setaffinity(0, allowed)
                sum_of_cores.value = sum(allowed)
                for _ in range(200):
                    comm.barrier()
                expected = allowed if pinned_to.value < 0 else {pinned_to.value}
                assert os.sched_getaffinity(0) == expected

    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {built}"
    tw.spawn(check, 4, timeout=DEADLINE, env={"LD_PRELOAD": preloaded})
