"""Keeps `torch.compile` from tracing into the backend, which it cannot follow."""

from types import FunctionType
from typing import TypeVar

import torch

T = TypeVar("T", bound=type)


def opaque(cls: T) -> T:
    """Make dynamo call every method of `cls` as it is.

    `torch.compiler.disable` does so too, but takes a microsecond a call and a second to import.
    """
    frames = torch._C._dynamo.eval_frame
    for name, method in list(vars(cls).items()):
        if not isinstance(method, FunctionType):
            continue
        try:
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
            vars(method)["_torchdynamo_disable"] = True
        except AttributeError:
            setattr(cls, name, torch.compiler.disable(method))  # type: ignore[no-untyped-call]
    return cls
