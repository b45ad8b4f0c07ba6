"""Torch's ways of passing tensors and options, brought to one form."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tensorwire.lowlevel import Op, Split, plain_tensor

_OPS: dict[Any, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}
# Checked by exact type, because `isinstance` runs a slow hook of ReduceOp's metaclass.
_OP_TYPES = frozenset([ReduceOp, ReduceOp.RedOpType])


def plain(tensor: Tensor) -> Tensor:
    """The tensor that holds the data. Torch hands a Python backend its wrappers unopened."""
    return tensor if type(tensor) is Tensor else plain_tensor(tensor)


def only(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """The tensor in a list of one, or a bare one."""
    if isinstance(tensors, Tensor):
        return plain(tensors)
    if len(tensors) != 1:
        raise ValueError(f"tensorwire takes one tensor from each rank, not {len(tensors)}")
    return plain(tensors[0])


def one_for_each(tensors: Sequence[Any]) -> list[Tensor]:
    """A list with a tensor for each rank, which may come inside a list of one."""
    if len(tensors) == 1 and not isinstance(tensors[0], Tensor):
        tensors = tensors[0]
    return [plain(tensor) for tensor in tensors]


def seconds(timeout: timedelta | float | None) -> float | None:
    """Torch passes zero or less when no timeout was given."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return timeout if timeout is not None and timeout > 0 else None


class Options(NamedTuple):
    op: Op
    root: int
    timeout: float | None
    blocking: bool


def read_options(*given: Any, **named: Any) -> Options:
    """Read an options object, or the root, op and timeout that torch's shorter forms take."""
    op, root, timeout, blocking = ReduceOp.SUM, 0, None, False
    for argument in (*given, *named.values()):
        if type(argument) in _OP_TYPES:
            op = argument
        elif isinstance(argument, int):
            root = argument
        elif isinstance(argument, timedelta):
            timeout = argument
        elif argument is not None:
            op, root = getattr(argument, "reduceOp", op), getattr(argument, "rootRank", root)
            timeout, blocking = argument.timeout, not getattr(argument, "asyncOp", True)
    kind = getattr(op, "op", op)
    if (name := _OPS.get(kind)) is None:
        raise ValueError(f"tensorwire does not support ReduceOp.{kind.name}")
    return Options(name, root, seconds(timeout), blocking)


def split(tensor: Tensor, rows: Sequence[int], size: int) -> Tensor | Split:
    """A part for each rank, with axis 0 cut into `rows`, or else evenly."""
    length = tensor.shape[0] if tensor.ndim else 1
    if not rows:
        if length % size:
            raise ValueError(f"axis 0 has {length} rows, which {size} ranks cannot share evenly")
        return tensor
    if len(rows) != size or sum(rows) != length:
        raise ValueError(f"split sizes {list(rows)} do not share {length} rows among {size} ranks")
    row = torch.Size(tensor.shape[1:]).numel()
    return Split(tensor, [int(count) * row for count in rows])
