"""Ranges for torch's profiler, which sees nothing of a Python backend by itself."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd import profiler

_NO_RANGE = nullcontext()


def profiled(name: str) -> AbstractContextManager[Any]:
    if profiler._is_profiler_enabled:
        return profiler.record_function(f"tensorwire:{name}")
    return _NO_RANGE
