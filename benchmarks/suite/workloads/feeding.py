"""Three producers feed batches to a trainer, which is rank 0.

They are ranks 1 to 3, or the workers of a `DataLoader` on rank 0 while those ranks sleep. Either
way each may be two batches ahead.
"""

import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

import tensorwire as tw
from benchmarks.suite.trial import Trial, require

PRODUCERS = 3
_WARM_UP, _COUNTED = 24, 60
_FLOATS_IN_PAGE = 1024


@dataclass(frozen=True)
class _Recipe:
    floats: int
    stride: int  # Of the elements that are written and read.
    pauses: tuple[float | None, ...] = (0.0,) * PRODUCERS  # None for one that produces nothing.

    def batches(self, producer: int, empty: Callable[[int], Any]) -> Iterator[dict[str, Any]]:
        if (pause := self.pauses[producer]) is None:
            return
        for number in itertools.count():
            if pause:
                time.sleep(pause)
            x = empty(self.floats)
            x[:: self.stride] = number
            yield {"x": x, "number": number, "producer": producer, "pid": os.getpid()}
            del x

    def check(self, batch: dict[str, Any]) -> None:
        lowest, highest = batch["x"][:: self.stride].aminmax()
        require(lowest.item() == highest.item() == batch["number"])


class _Dataset(torch.utils.data.IterableDataset):
    def __init__(self, recipe: _Recipe, shared: bool) -> None:
        self._recipe, self._empty = recipe, _empty_shared if shared else torch.empty

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._recipe.batches(torch.utils.data.get_worker_info().id, self._empty)


def _empty_shared(floats: int) -> torch.Tensor:
    """What torch's `default_collate` stacks into on a worker, which saves it a copy."""
    return torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * floats))


@contextmanager
def _fed(trial: Trial, feed: str, recipe: _Recipe) -> Iterator[Iterator[dict[str, Any]] | None]:
    """The trainer gets its batches. The other ranks get None, once they have produced theirs."""
    comm = trial.library.comm
    with ExitStack() as stack:
        if feed == "merge" and trial.leads:
            channels = [stack.enter_context(tw.Channel(comm, 1 + n)) for n in range(PRODUCERS)]
            yield (batch for _, batch in tw.merge(channels))
        elif feed == "merge":
            with suppress(tw.ClosedError), tw.Channel(comm, 0) as out:
                for batch in recipe.batches(comm.rank - 1, lambda n: tw.empty(n, torch.float32)):
                    out.send(batch, copy=False)
            yield None
        elif trial.leads:
            dataset = _Dataset(recipe, shared=feed == "shared loader")
            options = {"num_workers": PRODUCERS, "in_order": feed != "unordered loader"}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                batches = iter(torch.utils.data.DataLoader(dataset, None, **options))
            stack.callback(batches._shutdown_workers)
            yield batches
        else:
            yield None
    comm.barrier()


def _cpu_seconds(pid: int) -> float:
    """User and system time of all its threads. The clock is that of `clock_getcpuclockid`."""
    return time.clock_gettime(~pid << 3 | 2)


def cpu(trial: Trial, feed: str, whose: str, step: float = 0.0, whole: bool = False) -> float:
    """CPU seconds for each batch of a steady stream, of the trainer or of its producers too.

    Unless `whole`, one element of each page is written and read. So the page faults that a way of
    moving causes are counted, and next to none of the work that the batch would need anyway.
    """
    recipe = _Recipe(trial.size // 4, 1 if whole else _FLOATS_IN_PAGE)
    with _fed(trial, feed, recipe) as batches:
        if batches is None:
            return 0.0
        pids = {os.getpid()}

        def train(count: int) -> None:
            for batch in itertools.islice(batches, count):
                recipe.check(batch)
                pids.add(batch["pid"])
                if step:
                    time.sleep(step)

        while len(pids) <= PRODUCERS:
            train(_WARM_UP)
        counted = [os.getpid()] if whose == "trainer" else [*pids]
        before = sum(map(_cpu_seconds, counted))
        train(_COUNTED)
        return (sum(map(_cpu_seconds, counted)) - before) / _COUNTED


def beside_slow(trial: Trial, feed: str, third: str) -> float:
    """Seconds for each batch of the two producers that take 2 ms to make one."""
    pauses = (0.002, 0.002, 0.05 if third == "slow" else None)
    recipe = _Recipe(trial.size // 4, _FLOATS_IN_PAGE, pauses)
    with _fed(trial, feed, recipe) as batches:
        if batches is None:
            return 0.0

        def from_the_fast() -> Iterator[None]:
            for batch in batches:
                recipe.check(batch)
                if batch["producer"] < 2:
                    yield None

        fast = from_the_fast()
        for count in (_WARM_UP, _COUNTED):
            began = time.perf_counter()
            for _ in range(count):
                next(fast)
        return (time.perf_counter() - began) / count
