"""What a type checker tells a user. `make lint` runs mypy on this file, which is never executed.

Under --strict, an ignore comment that hides no error is itself an error.
"""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

import tensorwire as tw


def arrays() -> None:
    assert_type(tw.empty(3, np.float32), NDArray[np.float32])
    assert_type(tw.empty((2, 3), "bfloat16"), NDArray[Any])
    assert_type(tw.empty(3, torch.float16), torch.Tensor)


def collectives(comm: tw.Communicator, x: torch.Tensor, config: dict[str, int] | None) -> None:
    assert_type(comm.broadcast(x), torch.Tensor)
    assert_type(comm.broadcast(config), dict[str, int])
    assert_type(comm.gather(x), list[torch.Tensor] | None)
    assert_type(comm.all_gather_into([x, x], x), list[torch.Tensor])
    assert_type(comm.iall_reduce(x, "mean").wait(), torch.Tensor)
    comm.all_reduce(x, "average")  # type: ignore[arg-type]


def communicator(comm: tw.Communicator, error: tw.MismatchError) -> None:
    comm.timeout = None
    comm.timeout = "5"  # type: ignore[assignment]
    assert_type(tw.__version__, str)
    assert_type(tw.join().regroup(2, timeout=1), tw.Communicator)
    assert_type(comm.previous_ranks, tuple[int | None, ...])
    assert_type(error.path, tuple[Any, ...])
