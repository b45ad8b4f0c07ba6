"""Joining and closing again and again, by shared memory and by TCP in turn."""

import contextlib
import ctypes

from support.children import DEADLINE, Child, tell
from support.footprint import Footprint
from support.ranks import LARGE, SMALL, pattern

import tensorwire as tw

BATCH = 20  # The first warms up.
# Resident memory wanders as Python's caches fill. What malloc has handed out is exact.
MEMORY_SLACK, HEAP_SLACK = 1 << 20, 64 << 10


class Mallinfo2(ctypes.Structure):
    _fields_ = (
        ("_before", ctypes.c_size_t * 7),
        ("uordblks", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


def heap_in_use():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo2
    return mallinfo2().uordblks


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
        if not warm:
            warm, warm_heap = Footprint.measure(), heap_in_use()
        tell()
    return warm, Footprint.measure(warm), heap_in_use() - warm_heap


def check_cycles(folder, count):
    batches = count // BATCH
    with contextlib.ExitStack() as stack:
        ranks = [Child(be_rank, rank, f"file://{folder}", batches) for rank in range(2)]
        for rank in ranks:
            stack.callback(rank.close)
        for rank in ranks * (1 + batches):
            rank.hear()
        for rank in ranks:
            warm, footprint, heap_growth = rank.result()
            print(f"{count} cycles: from {warm} to {footprint}; heap {heap_growth:+} bytes")
            footprint.check_flat_since(warm, MEMORY_SLACK)
            assert heap_growth <= HEAP_SLACK
