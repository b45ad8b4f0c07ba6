"""Joining and closing again and again, by shared memory and by TCP in turn."""

import contextlib

from support.children import DEADLINE, Child, tell
from support.footprint import Footprint
from support.ranks import LARGE, SMALL, pattern

import tensorwire as tw

BATCH = 20  # The first warms up.
MEMORY_SLACK = 256 << 10


def join_and_close(rank, store, cycle):
    peer = 1 - rank
    with tw.init(rank, 2, store, transport=("auto", "tcp")[cycle % 2], timeout=DEADLINE) as comm:
        value = pattern(LARGE if cycle < 2 else SMALL)
        assert len(comm.group([0, 1]).sendrecv(value, peer, peer)) == len(value)
        # The close has something of each kind to clear away.
        comm.irecv(peer, tag=1)
        comm.send("never received", peer, tag=2)
        comm.barrier()


def be_rank(rank, store, batches):
    warm = None
    for _ in range(1 + batches):
        for cycle in range(BATCH):
            join_and_close(rank, store, cycle)
        warm = warm or Footprint.measure()
        tell()
    return warm, Footprint.measure(warm)


def check_cycles(folder, count):
    batches = count // BATCH
    with contextlib.ExitStack() as stack:
        ranks = [Child(be_rank, rank, f"file://{folder}", batches) for rank in range(2)]
        for rank in ranks:
            stack.callback(rank.close)
        for rank in ranks * (1 + batches):
            rank.hear()
        for rank in ranks:
            warm, footprint = rank.result()
            print(f"{count} cycles: from {warm} to {footprint}")
            footprint.check_flat_since(warm, MEMORY_SLACK)
