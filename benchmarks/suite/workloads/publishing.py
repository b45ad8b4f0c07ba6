"""Rank 0 publishes distilgpt2's weights, and every other rank subscribes."""

import ctypes
import functools
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from typing import Any

import numpy as np

import tensorwire as tw
from benchmarks.suite.needs import distilgpt2_file
from benchmarks.suite.trial import Trial, require

VERSIONS = 5
# After this long, a publisher has let go of its old versions' pages.
SETTLING_SECONDS = 3.0

_names = map(str, count())


@functools.cache
def _weights() -> dict[str, Any]:
    """Those of `state_dict()`: no attention masks, and a head that is tied to the embedding."""
    stored = import_module("safetensors.numpy").load_file(distilgpt2_file())
    weights = {name: x.copy() for name, x in stored.items() if not name.endswith(".attn.bias")}
    return weights | {"lm_head.weight": weights["transformer.wte.weight"]}


def _distinct() -> list[Any]:
    return [*{id(x): x for x in _weights().values()}.values()]


def _digest(weights: dict[str, Any]) -> int:
    """It reads every page."""
    return sum(int(x.reshape(-1).view("u4")[::512].sum()) for x in weights.values())


@contextmanager
def _ends(trial: Trial) -> Iterator[Any]:
    comm, name = trial.library.comm, next(_names)
    with tw.Publisher(comm, name) if trial.leads else tw.Subscriber(comm, 0, name) as end:
        yield end
        comm.barrier()


def _verify(trial: Trial, held: list[Any]) -> None:
    digest = _digest(_weights() if trial.leads else held[-1])
    require(len(set(trial.library.comm.all_gather(digest))) == 1)


def publish(trial: Trial, pages: str) -> float:
    """Subscribers keep only the newest version, or for `"new pages"` every one."""
    comm, held, seconds = trial.library.comm, [], []
    with _ends(trial) as end:
        for _ in range(VERSIONS):
            if trial.leads:
                weights, began = _weights(), time.perf_counter()
                end.publish(weights)
                seconds.append(time.perf_counter() - began)
            else:
                held = [*held, end.recv()] if pages == "new pages" else [end.recv()]
            comm.barrier()
        _verify(trial, held)
    return statistics.median(seconds[2:]) if trial.leads else 0.0


def copy(trial: Trial, pages: str) -> float:
    """NumPy's, of each distinct array: into buffers that were written before, or into new ones."""
    seconds = [0.0]
    if trial.leads:
        arrays, held, seconds = _distinct(), [], []
        for _ in range(VERSIONS):
            began = time.perf_counter()
            if pages == "new pages" or not held:
                held.append([np.empty_like(x) for x in arrays])
            for to, x in zip(held[-1], arrays, strict=True):
                np.copyto(to, x)
            seconds.append(time.perf_counter() - began)
    trial.library.barrier()
    return statistics.median(seconds[2:] or seconds)


def receive(trial: Trial) -> float:
    """All call it at once. It includes dropping the version before, which they have not read."""
    comm, gate, held, seconds = trial.library.comm, trial.folder / "gate", [], []
    others = comm.group(range(1, comm.size)) if not trial.leads else None
    if trial.leads and not gate.exists():
        os.mkfifo(gate)
    with _ends(trial) as end:
        for _ in range(VERSIONS):
            if others is None:
                end.publish(_weights())
                comm.barrier()
                os.close(ctypes.PyDLL(None).open(bytes(gate), os.O_RDONLY))  # It keeps the GIL.
                continue
            comm.barrier()
            began = time.perf_counter()
            held = [end.recv()]
            seconds.append(time.perf_counter() - began)
            others.barrier()
            if others.rank == 0:
                os.close(os.open(gate, os.O_WRONLY))
        _verify(trial, held)
    return statistics.median(seconds or [0.0])


def _proportional_bytes() -> int:
    """A page that n processes have read counts 1/n in each."""
    with open("/proc/self/smaps_rollup") as totals:
        return next(int(line.split()[1]) << 10 for line in totals if line.startswith("Pss:"))


def copies_held(trial: Trial) -> float:
    comm, held = trial.library.comm, []
    nbytes = sum(x.nbytes for x in _distinct()) if trial.leads else 0
    comm.barrier()
    before = _proportional_bytes()
    with _ends(trial) as end:
        for _ in range(VERSIONS):
            if trial.leads:
                end.publish(_weights())
            else:
                held = [end.recv()]
            _verify(trial, held)
        time.sleep(SETTLING_SECONDS)
        comm.barrier()
        added = sum(comm.all_gather(_proportional_bytes() - before))
    return added / nbytes if trial.leads else 0.0
