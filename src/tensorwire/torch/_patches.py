"""The functions of `torch.distributed` that pass over a Python backend, or hang on a typing error.

Each replacement leaves every group that is not ours, and every clean address, to the original.
"""

import functools
import importlib
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tensorwire.lowlevel import split_endpoint
from tensorwire.torch._errors import ArgumentValueError
from tensorwire.torch._group import Group
from tensorwire.torch._mixed import MixedGroup

_torchs_monitored_barrier = c10d.monitored_barrier
_rendezvous = vars(importlib.import_module("torch.distributed.rendezvous"))
_torchs_create_store = _rendezvous["_create_c10d_store"]


def apply() -> None:
    dist.monitored_barrier = c10d.monitored_barrier = _monitored_barrier
    dist.batch_isend_irecv = _batch_isend_irecv
    _rendezvous["_create_c10d_store"] = _create_store
    if attach := getattr(c10d, "_maybe_attach_flight_recorder", None):
        vars(c10d)[attach.__name__] = functools.partial(_attach_flight_recorder, attach)


@functools.wraps(_torchs_create_store)
def _create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
    """The original takes any text for a host's name, and tries to reach it until its timeout."""
    try:
        host, its_port = split_endpoint(hostname)
        if its_port not in (None, port):
            raise ValueError(f"its port is not {port}")
    except ValueError as error:
        named = "MASTER_ADDR=" if hostname == os.environ.get("MASTER_ADDR") else "the host "
        raise ArgumentValueError(f"{named}{hostname!r} is not valid: {error}") from None
    return _torchs_create_store(host, port, *args, **kwargs)


def _attach_flight_recorder(attach: Any, group: dist.ProcessGroup, *args: Any) -> None:
    """Newer versions of torch give one to every group, and it needs a C++ backend."""
    if not isinstance(group, Group):
        attach(group, *args)


@functools.wraps(c10d.monitored_barrier)
def _monitored_barrier(
    group: dist.ProcessGroup | None = None,
    timeout: timedelta | None = None,
    wait_all_ranks: bool = False,
) -> None:
    """The original refuses every backend but gloo."""
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, Group):
        chosen.monitored_barrier(timeout, wait_all_ranks)
    else:
        _torchs_monitored_barrier(group, timeout, wait_all_ranks)


@functools.wraps(c10d.batch_isend_irecv)
def _batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> Any:
    """In torch 2.13 the original coalesces only in a C++ group, and NCCL may deadlock."""
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    if isinstance(first, dist.P2POp) and isinstance(first.group, MixedGroup):
        device = first.tensor.device
        backend = first.group._get_backend(device) if device.type in first.group._others else None
        if getattr(backend, "supports_coalescing", False):
            c10d._check_p2p_op_list(p2p_op_list)  # noqa: SLF001
            with c10d._coalescing_manager(first.group, device, async_ops=True) as coalesced:
                for one in p2p_op_list:
                    side = "group_dst" if one.op == dist.isend else "group_src"
                    one.op(one.tensor, group=one.group, tag=one.tag, **{side: one.group_peer})
            return coalesced.works
    return c10d.batch_isend_irecv(p2p_op_list)
