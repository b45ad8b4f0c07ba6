"""Registration with torch, and the making of each group."""

import re
import sys
from typing import Any

import torch
import torch.distributed as dist

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.torch import _kernels, _mixed, _patches, _shrinking
from tensorwire.torch._group import NAME, Group, Identity, join
from tensorwire.torch._job import Job

_HASHED_NAME = re.compile("[0-9a-f]{40}")


def register() -> None:
    # Unlike `is_available`, counting devices leaves a later fork able to use CUDA.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=devices)
    _patches.apply()
    _shrinking.apply()


def _create_group(options: Any, backend_options: Any) -> Group:
    # torch drops every other backend of a group once one is written in Python, and tells that one
    # nothing of them. They can only be found among its caller's variables.
    caller = sys._getframe(1).f_locals
    config = caller.get("backend_config")
    backends = config.get_device_backend_map() if config else {"cpu": NAME}
    ours = [device for device, backend in backends.items() if backend == NAME]
    for device in {"cpu", "cuda"}.intersection(ours):
        _kernels.register(device)
    timeout, members = options.timeout.total_seconds(), options.global_ranks_in_group
    identity = Identity(options.group_id, options.store, timeout, ours, members)
    if len(ours) == len(backends):
        comm, job = _join(options)
        return Group(comm, identity, job)
    others = _mixed.other_groups(caller["pg"], backends, options, backend_options)
    comm, job = _join(options)
    return _mixed.MixedGroup(comm, identity, job, others)


def _join(options: Any) -> tuple[tw.Communicator, Job | None]:
    world = dist.group.WORLD
    name = f"torch-{options.group_id}"
    if isinstance(world, Group) and options.global_ranks_in_group:
        # The name of a group that only its members make depends on what other groups each is in.
        name = "torch" if _HASHED_NAME.fullmatch(options.group_id) else name
        return world._comm.group(options.global_ranks_in_group, name), None
    timeout = options.timeout.total_seconds()
    job = Job(join(options.store, options.group_rank, options.group_size, name, timeout))
    # Calls go through a duplicate, so that shrinking can close that and keep the links.
    return lowlevel.duplicate(job, "torch"), job
