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


async def channels(comm: tw.Communicator, any_kind: tw.Channel) -> None:
    plain = tw.Channel(comm, 1)
    plain.send(object())
    assert_type(plain.recv(), Any)
    assert_type(next(any_kind), Any)
    async with tw.Channel[int](comm, 1) as numbers:
        await numbers.asend("1", copy=False)  # type: ignore[arg-type]
        assert_type(await numbers.arecv(timeout=1), int)
        assert_type([number async for number in numbers], list[int])
        assert_type(list(tw.merge([numbers])), list[tuple[tw.Channel[int], int]])
    coming_and_going = tw.merge(keep_open=True)
    coming_and_going.add(plain)
    assert_type(await anext(coming_and_going), tuple[tw.Channel, Any])


def publishing(comm: tw.Communicator) -> None:
    untyped = tw.Subscriber(comm, 0)
    assert_type(untyped.recv(), Any)
    assert_type(next(tw.Subscriber[int](comm, 0)), int)
    tw.Publisher[int](comm).publish("1")  # type: ignore[arg-type]
