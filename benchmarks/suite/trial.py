"""One turn of one library at one workload, as a rank sees it: its data, its clock, its checks."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite.libraries import Call, Library

# The period is prime, so a piece that lands at the wrong offset shows.
_PATTERN = np.tile(np.arange(4093, dtype=np.float32), 16)

UNTIL_THE_END = ExitStack()


class WrongDataError(Exception):
    pass


@dataclass
class Trial:
    library: Library
    folder: Path
    size: int
    buffers: int
    repeats: int
    step_seconds: float = 0.0
    traffic: float = 0.0  # the bytes that this rank's host sent, over the least possible

    @property
    def leads(self) -> bool:
        return self.library.rank == 0

    @property
    def peer(self) -> int:
        return 1 - self.library.rank

    def array(self, seed: int, kind: str = "numpy", count: int | None = None) -> Any:
        """`size` bytes of float32, or `count` of them, from the array library's own allocator."""
        count = self.size // 4 if count is None else count
        if kind == "torch":
            import torch

            return fill(torch.empty(count), seed)
        return fill(np.empty(count, np.float32), seed)

    def arrays(self, seed: int, kind: str = "numpy") -> list[Any]:
        return [self.array(seed, kind) for _ in range(self.buffers)]

    def time(self, step: Callable[[], object]) -> float:
        """Seconds that one step takes, after a warm-up."""
        for _ in range(self.repeats // 5 + 1):
            step()
        self.library.barrier()
        self.step_seconds = mean_seconds(step, self.repeats)
        # A rank that is done must not take the memory bus or a core from one that is not.
        self.library.barrier()
        return self.step_seconds


def mean_seconds(step: Call, repeats: int, finish: Call | None = None) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    if finish:
        finish()
    return (time.perf_counter() - began) / repeats


def lasting(set_up: Callable[..., Iterator[Any]]) -> Call:
    """What a generator yields is made once, for all trials. It resumes when the rank ends."""
    return functools.cache(lambda *args: UNTIL_THE_END.enter_context(contextmanager(set_up)(*args)))


def _stretches(x: Any, seed: int, scale: int) -> Iterator[tuple[Any, Any]]:
    flat, wanted = np.asarray(x).reshape(-1), _PATTERN * scale + seed
    for start in range(0, flat.size, wanted.size):
        stretch = flat[start : start + wanted.size]
        yield stretch, wanted[: stretch.size]


def fill(x: Any, seed: int) -> Any:
    for stretch, wanted in _stretches(x, seed, 1):
        stretch[:] = wanted
    return x


def verify(arrays: list[Any], seed: int, scale: int = 1) -> None:
    """Each array must hold what `fill` writes for seed 0, times `scale`, plus `seed`."""
    require(all(np.array_equal(*pair) for x in arrays for pair in _stretches(x, seed, scale)))


def require(correct: object) -> None:
    if not correct:
        raise WrongDataError("the data that arrived is not what was sent")
