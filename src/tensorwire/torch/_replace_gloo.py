"""Makes every group that asks for gloo a tensorwire group, for `--replace-gloo`."""

import functools
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tensorwire.torch import _by_hand
from tensorwire.torch._backend_object import BackendObject
from tensorwire.torch._group import NAME, Group

_create_group = c10d._new_process_group_helper
_wrap_in_checks = c10d._create_process_group_wrapper


def install() -> None:
    c10d._new_process_group_helper = _create_group_without_gloo
    c10d._create_process_group_wrapper = _wrap_others_in_checks
    _by_hand.install()


@functools.wraps(_create_group)
def _create_group_without_gloo(
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def create(backends: str, where_gloo_stays: str) -> Any:
        with _by_hand.keeping_gloo(where_gloo_stays):
            place = group_size, group_rank, global_ranks_in_group
            return _create_group(*place, backends, *args, **kwargs)

    if kwargs.get("enable_reconfigure"):
        return create(backend, _by_hand.RECONFIGURED)
    config = dist.BackendConfig(dist.Backend(backend))
    named = config.get_device_backend_map()
    ours = {device: NAME for device in ("cpu", "cuda") if named.get(device) == "gloo"}
    if ours and getattr(c10d, "_use_torchcomms_enabled", bool)():
        _by_hand.say_gloo_is_kept("while torch is set to use torchcomms")
        ours = {}
    pairs = ",".join(f"{device}:{name}" for device, name in (named | ours).items())
    group, store = create(pairs if ours else backend, "for a device other than the CPU or CUDA")
    if ours and isinstance(group, Group):
        # Scripts branch on the backend's name, so it goes on saying what they asked for.
        group._stand_in_for("nccl" if "nccl" in named.values() else "gloo")
        c10d._world.pg_map[group] = backend, store
        c10d._world.pg_backend_config[group] = str(config)
        if global_ranks_in_group:  # On gloo, to make a group is to meet its members.
            group._comm.barrier(timeout=group._runner.timeout)
    return group, store


@functools.wraps(_wrap_in_checks)
def _wrap_others_in_checks(wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
    """Ours check their collectives themselves."""
    if type(wrapped_pg) is BackendObject:
        return wrapped_pg
    with _by_hand.keeping_gloo("in the checks that TORCH_DISTRIBUTED_DEBUG adds to other backends"):
        return _wrap_in_checks(wrapped_pg, *args, **kwargs)
