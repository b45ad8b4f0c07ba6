"""Collectives over any number of ranks. A size is that of the largest array in the call."""

import math
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.suite.trial import Trial, fill, require, verify


class Collective:
    """One call with its arrays. Part p of rank r's input has the seed 1 + r + p * ranks."""

    def __init__(self, trial: Trial, call: str, kind: str) -> None:
        library, self._call = trial.library, call
        self._rank, self._ranks = library.rank, library.size
        if call in ("all_reduce", "broadcast"):
            self.given = self.out = trial.array(1 + self._rank, kind)
            self.run = partial(library.all_reduce, self.given)
            if call == "broadcast":
                self.run = partial(library.broadcast_into, self.given, 0)
            return
        part = max(1, trial.size // 4 // self._ranks)
        whole = part * self._ranks
        self.given = trial.array(0, kind, part if call == "all_gather" else whole)
        self.out = trial.array(-1, kind, part if call == "reduce_scatter" else whole)
        self.load()
        arrays = (self.out, self.given) if library.output_first else (self.given, self.out)
        self.run = partial(getattr(library, call), *arrays)

    def load(self) -> None:
        parts = self._ranks if self._call in ("reduce_scatter", "all_to_all") else 1
        for index, part in enumerate(self.given.reshape(parts, -1)):
            fill(part, 1 + self._rank + index * self._ranks)

    def check(self, patterned: bool = True) -> None:
        """Unless it was `patterned` by `load`, every element of rank r's input was 1 + r."""
        ranks, scale = self._ranks, int(patterned)
        own_part, total = scale * self._rank * ranks, sum(range(1 + ranks))
        if self._call == "broadcast":
            verify([self.out], 1, scale)
        elif self._call == "all_reduce":
            verify([self.out], total, scale * ranks)
        elif self._call == "reduce_scatter":
            verify([self.out], total + own_part * ranks, scale * ranks)
        else:
            for seed, part in enumerate(self.out.reshape(ranks, -1), 1):
                verify([part], seed + (own_part if self._call == "all_to_all" else 0), scale)


def barrier(trial: Trial) -> float:
    library = trial.library
    seconds = trial.time(library.barrier)
    if trial.leads:
        time.sleep(0.002)
    entered = np.array([time.monotonic()])
    library.barrier()
    left = time.monotonic()
    library.broadcast_into(entered, 0)
    require(left >= entered[0])
    return seconds


def of_new_data(trial: Trial, call: str, kind: str = "numpy") -> float:
    """Writing the input and then making the call, so that no reader has the data in its cache."""
    collectives = [Collective(trial, call, kind) for _ in range(trial.buffers)]
    # Never zero, because some processors skip storing zeros over zeros.
    value, writes = 1 + trial.library.rank, call != "broadcast" or trial.leads
    steps = [(collective.given, collective.run) for collective in collectives]

    def write_and_call() -> None:
        for given, run in steps:
            if writes:
                given[:] = value
            run()

    seconds = trial.time(write_and_call)
    for collective in collectives:
        collective.check(patterned=False)
        collective.load()
        collective.run()
        collective.check()
    return seconds / len(steps)


def _time_sums(trial: Trial, xs: list[Any]) -> float:
    """They add zeros, which cannot overflow."""
    reduce = trial.library.all_reduce
    for x in xs:
        x[:] = 0

    def reduce_each() -> None:
        for x in xs:
            reduce(x)

    return trial.time(reduce_each) / len(xs)


def all_reduce(trial: Trial, kind: str = "numpy") -> float:
    """One sum in place."""
    collectives = [Collective(trial, "all_reduce", kind) for _ in range(trial.buffers)]
    seconds = _time_sums(trial, [collective.given for collective in collectives])
    for collective in collectives:
        collective.load()
        collective.run()
        collective.check()
    return seconds


def all_reduce_of(trial: Trial, dtype: str, shared: bool = False) -> float:
    """One of our sums of `size` bytes of any float. With `shared`, arrays come from `tw.empty`."""
    import ml_dtypes  # noqa: F401 (It teaches NumPy the name bfloat16.)

    import tensorwire as tw

    library, count = trial.library, trial.size // np.dtype(dtype).itemsize
    xs = [(tw.empty if shared else np.empty)(count, dtype) for _ in range(trial.buffers)]
    seconds = _time_sums(trial, xs)
    # A bfloat16 holds whole numbers only up to 256, so the terms are 0, 1 and 2.
    bits = np.arange(4093) % 2
    term = np.resize((bits + library.rank % 2).astype(dtype), count)
    total = np.resize((bits * library.size + library.size // 2).astype(dtype), count)
    for x in xs:
        x[:] = term
        require(np.array_equal(library.all_reduce(x).view("u2"), total.view("u2")))
    return seconds


def all_reduce_tree(trial: Trial, kind: str, mixed: bool = False, joined: bool = False) -> float:
    """One of our sums of 200 gradients of `size` bytes each, in a dict or `joined` in one array."""
    library, count = trial.library, trial.size // 4
    shapes: list[tuple[int, ...]] = [(count,)] * 200
    if mixed:
        layers = [(rows, count // 16) for rows in (8, 16, 32, 64, 40) * 20]
        shapes = [shape for weight in layers for shape in (weight, weight[:1])]
    if joined:
        shapes = [(sum(map(math.prod, shapes)),)]
    arrays = [trial.array(0, kind, math.prod(shape)).reshape(shape) for shape in shapes]
    x = arrays[0] if joined else {f"layers.{n}.weight": array for n, array in enumerate(arrays)}
    for array in arrays:
        array[:] = 0
    seconds = trial.time(partial(library.all_reduce, x))
    for number, array in enumerate(arrays):
        fill(array, number + library.rank)
    library.all_reduce(x)
    for number, array in enumerate(arrays):
        verify([array], number * library.size + sum(range(library.size)), library.size)
    return seconds
