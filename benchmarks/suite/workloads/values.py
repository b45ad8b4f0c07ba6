"""Values that programs hold: their own types, and scattered blocks of a cache."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorwire as tw
from benchmarks.suite import system
from benchmarks.suite.trial import Trial, fill, require, verify

FIELDS = ["states", "actions", "rewards", "values", "logits", "masks", "returns", "weights"]
RECORDS: dict[str, Callable[..., Any]] = {
    "dict": dict,
    "dataclass": tw.register(dataclasses.make_dataclass("Plain", FIELDS)),
    "slots": tw.register(dataclasses.make_dataclass("Slotted", FIELDS, slots=True)),
    "named tuple": tw.register(collections.namedtuple("Named", FIELDS)),
}
BLOCK_BYTES = 4096


def record(trial: Trial, kind: str) -> float:
    """Half a round trip of a record with an array in each field."""
    comm, peer = trial.library.comm, trial.peer
    value = RECORDS[kind](**{name: trial.array(0) for name in FIELDS})

    def round_trip() -> None:
        nonlocal value
        if trial.leads:
            comm.send(value, peer)
        value = comm.recv(peer)
        if not trial.leads:
            comm.send(value, peer)

    seconds = trial.time(round_trip)
    require(type(value) is RECORDS[kind])
    verify([value[name] if kind == "dict" else getattr(value, name) for name in FIELDS], 0)
    return seconds / 2


def _mover(trial: Trial, way: str) -> tuple[Callable[[], None], Callable[[], None]]:
    """A move of half of rank 0's cache into half of rank 1's, and the check of it."""
    import torch

    comm, count, width = trial.library.comm, trial.size // BLOCK_BYTES, BLOCK_BYTES // 4
    cache = torch.zeros(2 * count, width)
    ids = torch.from_numpy(np.random.default_rng(comm.rank).permutation(2 * count)[:count])
    if trial.leads:
        cache[ids] = fill(torch.empty(count, width), 0)
    buffer = torch.zeros(count, width) if way == "kept buffers" else None

    def send() -> None:
        blocks = (
            tw.take(cache, ids) if way == "take" else torch.index_select(cache, 0, ids, out=buffer)
        )
        comm.send(blocks, 1)
        comm.recv(1)

    def receive() -> None:
        if way == "take":
            comm.recv_into(tw.take(cache, ids), 0)
        elif buffer is None:
            cache.index_copy_(0, ids, comm.recv(0))
        else:
            comm.recv_into(buffer, 0)
            cache.index_copy_(0, ids, buffer)
        comm.send(None, 0)

    return send if trial.leads else receive, lambda: verify([cache[ids]], 0)


def blocks(trial: Trial, way: str) -> float:
    move, check = _mover(trial, way)
    seconds = trial.time(move)
    check()
    return seconds


def blocks_memory(trial: Trial, way: str) -> float:
    """How far one move lifts a rank's peak resident memory."""
    move, check = _mover(trial, way)
    trial.library.barrier()
    system.forget_peak()
    before = system.resident_bytes()
    move()
    added = system.peak_bytes() - before
    check()
    return max(0, added)
