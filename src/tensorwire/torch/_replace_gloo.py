"""Makes every group that asks for gloo a tensorwire group, for `tensorwire run --replace-gloo`."""

import functools
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tensorwire.torch._group import NAME

_create_group = c10d._new_process_group_helper


def install() -> None:
    c10d._new_process_group_helper = _create_group_without_gloo  # type: ignore[assignment]


@functools.wraps(_create_group)
def _create_group_without_gloo(
    size: int, rank: int, members: list[int], backend: str, *args: Any, **kwargs: Any
) -> Any:
    config = dist.BackendConfig(dist.Backend(backend))
    named = config.get_device_backend_map()
    if dist.Backend.GLOO not in named.values():
        return _create_group(size, rank, members, backend, *args, **kwargs)
    pairs = [f"{device}:{NAME if name == 'gloo' else name}" for device, name in named.items()]
    group, store = _create_group(size, rank, members, ",".join(pairs), *args, **kwargs)
    world = c10d._world  # noqa: SLF001
    if group in world.pg_map:
        # Scripts branch on `get_backend()`, so it goes on saying what they asked for.
        world.pg_map[group] = backend, store
        world.pg_backend_config[group] = str(config)
    return group, store
