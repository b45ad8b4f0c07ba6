"""What stands for a `ProcessGroupGloo`: a group's `_get_backend()`, or one built by hand."""

from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from tensorwire.torch._calls import CALLS
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._methods import backend_method

_NOT_IN_GLOO_EITHER = [
    *("shrink", "suspend", "resume", "memory_stats", "allocate_tensor"),
    *("_start_coalescing", "_end_coalescing", "_start_time_estimate", "_end_time_estimate"),
]


class BackendObject:
    """Torch 2.13's `Backend` cannot be subclassed, but `isinstance` believes `__class__`."""

    supports_coalescing = supports_shrinking = supports_time_estimate = False
    _supports_time_estimate = False
    supports_splitting = False  # Or torch would pass it to NCCL, as the one to split from.

    def __init__(self, group: Any) -> None:
        self._group = group

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dist.ProcessGroupGloo

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_IN_GLOO_EITHER:
            return lambda *_, **__: _unsupported(name)
        if name in ("Device", "Options", "_Options", "create_device", "create_default_device"):
            return getattr(dist.ProcessGroupGloo, name)
        return getattr(object.__getattribute__(self, "_group"), name)

    @property
    def options(self) -> Any:
        group = self._group
        if group._options is None:
            options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout = timedelta(seconds=group._runner.timeout)
            options.group_name = group.group_name
            options.global_ranks_in_group = group._identity.global_ranks
            group._options = options
        return group._options

    @property
    def mem_allocator(self) -> NoReturn:
        _unsupported("mem_allocator")

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def _set_group_uid(self, pg_uid: str) -> None:
        self._group._set_group_name(pg_uid)

    def split(self, store: Store, ranks: list[int], opts: Any) -> Any:
        group = self._group.split_group(ranks, opts._timeout, group_name=opts.group_name)
        return group and group._backend_object()

    def merge(self, store: Store, opts: Any, rank: int, size: int) -> Any:
        return self._group._merged(
            store, rank, size, opts._timeout, opts.group_name
        )._backend_object()

    def get_error(self) -> Any:
        """Errors are raised by the calls that meet them."""
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        """It is connected already."""

    def setUsePgForSymmMemRendezvous(self, value: bool) -> None:
        self._group.use_pg_for_symm_mem_rendezvous = value


def _unsupported(name: str) -> NoReturn:
    raise RuntimeError(f"Backend tensorwire does not support {name}, and nor does gloo")


for _name, _call in {**CALLS, "allreduce_sparse": CALLS["allreduce"]}.items():
    setattr(BackendObject, _name, backend_method(_call))
opaque(BackendObject)
