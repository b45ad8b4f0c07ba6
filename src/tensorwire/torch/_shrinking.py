"""`dist.shrink_group`. Torch checks the arguments, and we put the new group in the old one's place.

Torch's own way to do that calls the store, which may have died with rank 0, and takes only a C++
backend. It also picks the remaining ranks by their global numbers, though it was given the group's.
"""

import functools
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, _register_process_group
from torch.distributed import distributed_c10d as c10d

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.torch._arguments import seconds
from tensorwire.torch._backend_object import BackendObject
from tensorwire.torch._group import Group, Identity
from tensorwire.torch._job import cut_off_excluded
from tensorwire.torch._mixed import MixedGroup
from tensorwire.torch._operators import served

_SUFFIX = ":shrunk-to-"


def apply() -> None:
    """Torch looks its steps up at each call, so `shrink_group` may have been imported already."""
    ours: dict[str, Callable[..., Any]] = {
        "_validate_shrink_backend_requirements": _backend_to_shrink,
        "_finalize_shrunk_group": _replace_group,
    }
    if not all(hasattr(c10d, name) for name in (*ours, "_destroy_all_other_groups")):
        return
    for name, step in ours.items():
        setattr(c10d, name, functools.partial(step, getattr(c10d, name)))
    can_shrink = property(lambda backend: _obstacle(backend._group) is None)
    for name, member in {"supports_shrinking": can_shrink, "shrink": _shrink}.items():
        setattr(BackendObject, name, member)


def _obstacle(group: dist.ProcessGroup) -> str | None:
    if isinstance(group, MixedGroup):
        return "has another backend too"
    # Leaving the job itself would close the links that the new group needs.
    if not isinstance(group, Group) or group._job is group._comm:
        return "was built by hand or merged"
    if group not in c10d._world.pg_map or group not in c10d._world.pg_group_ranks:
        return "has been destroyed, or is not from init_process_group or new_group"
    return None


def _check(group: dist.ProcessGroup) -> None:
    if obstacle := _obstacle(group):
        raise TypeError(f"tensorwire cannot shrink a group that {obstacle}")


def _backend_to_shrink(original: Callable[..., Any], target: dict[str, Any]) -> Any:
    """The original would shrink a mixed group's NCCL alone, and drop the rest."""
    if target["process_group"] in served:
        _check(target["process_group"])
    return original(target)


def _shrink(
    backend: BackendObject,
    ranks_to_exclude: Collection[int],
    shrink_flags: int = 0,
    opts_override: Any = None,
) -> BackendObject:
    old: Group = backend._group
    _check(old)
    timeout = _timeout_in(opts_override) or old._runner.timeout
    excluded = {lowlevel.checked_rank(rank, old.size()) for rank in ranks_to_exclude}
    remaining = [rank for rank in range(old.size()) if rank not in excluded]
    name, known = _unused_name(old, len(remaining)), old._identity.global_ranks
    identity = Identity(
        name,
        PrefixStore(f"{name}/", old.get_group_store()),
        timeout,
        old._identity.devices,
        [known[rank] for rank in remaining] if known else [],
    )
    new = old._derived(old._comm.group(remaining, "shrunk"), identity)
    if shrink_flags == vars(c10d)["SHRINK_ABORT"]:
        for comm in _everything_to_leave(old):
            comm.abort()
    return new._backend_object()


def _timeout_in(options: Any) -> float | None:
    if options is None:
        return None
    if not isinstance(timeout := getattr(options, "_timeout", None), timedelta):
        raise TypeError(f"pg_options must be a backend's options, not {type(options).__name__}")
    return seconds(timeout)


def _unused_name(old: Group, size: int) -> str:
    """The same on every rank, unless torch has given one hashed name to two groups in turn."""
    name = f"{old.group_name.partition(_SUFFIX)[0]}{_SUFFIX}{size}"
    while name in c10d._world.pg_names.values():
        name += "+"
    return name


def _everything_to_leave(group: Group) -> list[tw.Communicator]:
    """An excluded rank may yet begin a first `monitored_barrier`, and must find us gone there."""
    if group._comm.closed:
        return []
    return [group._monitor.communicator(), group._comm]


def _replace_group(
    original: Callable[..., Any], target: dict[str, Any], excluded: set[int], backend: Any
) -> Any:
    if type(backend) is not BackendObject:
        return original(target, excluded, backend)
    old, new = target["process_group"], backend._group
    new._job, old._job = old._job, None
    try:
        # Not a full close: pending work may need an excluded rank, which need never come.
        for comm in _everything_to_leave(old):
            lowlevel.close_after_failure(comm)
    finally:  # Even if the warning about its sends is made an error.
        if new._job:
            cut_off_excluded(old._comm, excluded, new._comm)
        if target["is_default_group"]:
            _replace_default_group(old, new)
        else:
            _replace_subgroup(old, new, excluded)
    return new


def _replace_default_group(old: Group, new: Group) -> None:
    for group in c10d._world.pg_map:
        if isinstance(group, Group):
            for comm in _everything_to_leave(group):
                comm.abort()
    vars(c10d)["_destroy_all_other_groups"](old)
    # `src`, `dst` and `new_group` take the new numbers, so the table must have those too.
    _take_place(old, new, [*range(new.size())])
    new._set_group_desc("default:shrunken")
    c10d._update_default_pg(new)
    c10d._world.group_count = 1  # As after `init_process_group`.


def _replace_subgroup(old: Group, new: Group, excluded: set[int]) -> None:
    group_rank_of = c10d._world.pg_group_ranks[old]
    in_order = sorted(group_rank_of, key=group_rank_of.__getitem__)
    _take_place(old, new, [one for one in in_order if group_rank_of[one] not in excluded])
    new._set_group_desc(f"{old.group_name}:shrunk")


def _take_place(old: Group, new: Group, global_ranks: list[int]) -> None:
    world: Any = c10d._world
    name: Any = new.group_name
    (backend_name, store), config = world.pg_map[old], world.pg_backend_config[old]
    c10d._abort_process_group(old)
    # Groups are counted afresh, and one of another backend must not find an old one's keys.
    world.pg_map[new] = backend_name, PrefixStore(f"{name}/", store)
    world.pg_names[new], world.pg_backend_config[new] = name, config
    world.pg_group_ranks[new] = {one: rank for rank, one in enumerate(global_ranks)}
    world.pg_to_tag[new] = f"ptd:{name}"
    for tag in "", f"ptd:{name}":
        world.tags_to_pg.setdefault(tag, []).append(new)
    _register_process_group(name, new)
    new.bound_device_id = old.bound_device_id
