"""Kernels for the functional collectives whose C++ ones go around a Python group.

Compiled graphs call these. A group that is not ours still gets torch's own kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group

from tensorwire.torch._operators import served

_NAMESPACE = "_c10d_functional"
_library: Any = torch.library.Library(_NAMESPACE, "IMPL")  # type: ignore[no-untyped-call]


def _all_gather_out(group: Any, input: Tensor, _size: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, input))
    return out


def _reduce_scatter_out(group: Any, input: Tensor, op: str, _size: int, *, out: Tensor) -> Tensor:
    reduce_op = getattr(dist.ReduceOp, op.upper())
    _register_work(out, group.reduce_scatter_single(out, input, reduce_op))
    return out


def _batch_p2p(
    group: Any, ops: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    """Waiting for the tensor that stands for an operation waits for that operation."""
    if unknown := set(ops) - {"isend", "irecv"}:
        raise ValueError(f"expected isend or irecv, not {', '.join(sorted(unknown))}")
    handles = []
    for op, peer, tag, tensor in zip(ops, peers, tags, tensors, strict=True):
        handle, start = (tensor, group.recv) if op == "irecv" else (tensor.new_empty(0), group.send)
        _register_work(handle, start([tensor], peer, tag))
        handles.append(handle)
    return handles


_KERNELS: dict[str, Callable[..., Any]] = {
    "all_gather_into_tensor_out": _all_gather_out,
    "reduce_scatter_tensor_out": _reduce_scatter_out,
    "batch_p2p_ops": _batch_p2p,
}


@functools.cache
def register(device: str) -> None:
    for name, ours in _KERNELS.items():
        if hasattr(getattr(torch.ops, _NAMESPACE), name):
            original = torch.library.get_kernel(f"{_NAMESPACE}::{name}", device.upper())
            _library.impl(name, _for_our_groups(ours, original), device.upper(), with_keyset=True)


def _for_our_groups(ours: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        *leading, group = args
        if isinstance(group, str):
            group = _resolve_process_group(group)  # type: ignore[arg-type]
        if group in served:
            return ours(group, *leading, **kwargs)
        return original.call_boxed(keys, *args, **kwargs)

    return kernel
