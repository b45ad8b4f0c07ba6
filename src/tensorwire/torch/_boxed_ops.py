"""A `ReduceOp` as the c10d operators take it. Before torch 2.16, only C++ can make one."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from tensorwire.lowlevel import Op
from tensorwire.torch._arguments import OPS, op_name


class _Caught(Exception):
    pass


def _box(op: Any) -> Any:
    """Have C++ begin an all-reduce, and take the op from it."""
    caught = []

    class Bait(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            caught.append(args[2])
            raise _Caught

    with suppress(_Caught):
        bait = torch.Tensor._make_subclass(Bait, torch.empty(0, device="cpu"))
        dist.ProcessGroup(0, 1).allreduce([bait], op)  # type: ignore[call-arg]
    return caught[0]


BOXED = {name: _box(op) for op, name in OPS.items()}
CAN_READ_OTHERS = hasattr(BOXED["sum"], "op")
"""Whether one that is not from `BOXED` can be told. In torch 2.9 it cannot."""
_NAMES = {hash(boxed): name for name, boxed in BOXED.items()}  # That is the C++ object's address.


def name_of(boxed: Any) -> Op:
    if name := _NAMES.get(hash(boxed)):
        return name
    if not CAN_READ_OTHERS:
        raise TypeError(f"torch {torch.__version__} does not say which reduction this is")
    return op_name(dist.ReduceOp.RedOpType(boxed.op()))
