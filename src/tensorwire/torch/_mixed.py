"""Groups such as "cpu:tensorwire,cuda:nccl", in which another backend serves some devices."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d as c10d

import tensorwire as tw
from tensorwire.torch._calls import CALLS
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._group import NAME, Group, Identity
from tensorwire.torch._job import Job


def other_groups(
    begun: dist.ProcessGroup, backends: dict[str, str], options: Any, backend_options: Any
) -> dict[str, dist.ProcessGroup]:
    """The group that serves each device that we do not.

    `begun` is the group that torch was building, with the backends named before ours.
    """
    made: dict[str, Any] = {backends[d.type]: begun._get_backend(d) for d in begun._device_types}
    others: dict[str, dist.ProcessGroup] = {}
    for device, name in backends.items():
        if name == NAME:
            continue
        if name not in made:
            made[name] = _create_backend(name, device, options, backend_options)
        if isinstance(made[name], dist.ProcessGroup):
            others[device] = made[name]
            continue
        begun._register_backend(torch.device(device), _backend_type(name), made[name])
        begun._set_default_backend(_backend_type(name))
        others[device] = begun
    return others


def _backend_type(name: str) -> dist.ProcessGroup.BackendType:
    return dist.Backend.backend_type_map.get(name, dist.ProcessGroup.BackendType.CUSTOM)


def _create_backend(name: str, device: str, options: Any, backend_options: Any) -> Any:
    store = PrefixStore(f"{device}/", options.store)
    place = store, options.group_rank, options.group_size
    if plugin := dist.Backend._plugins.get(name.upper()):
        if not plugin.extended_api:
            return plugin.creator_fn(*place, options.timeout)
        theirs = type(options)()
        for field, member in vars(type(options)).items():
            if isinstance(member, property) and (value := getattr(options, field)) is not None:
                setattr(theirs, field, value)
        theirs.store = store
        return plugin.creator_fn(theirs, backend_options)
    if name not in (dist.Backend.GLOO, dist.Backend.NCCL):
        raise ValueError(f"name '{device}:{name}' before {NAME} in the backend string")
    if not dist.is_backend_available(name):
        raise RuntimeError(f"this build of torch has no {name}, which was named for {device}")
    if name == dist.Backend.GLOO:
        backend: Any = c10d.ProcessGroupGloo(*place, options.timeout)
    else:
        settings = backend_options or c10d.ProcessGroupNCCL.Options()
        settings._timeout, settings.group_name = options.timeout, options.group_id
        settings.global_ranks_in_group = options.global_ranks_in_group
        backend = c10d.ProcessGroupNCCL(*place, settings)
    backend._set_sequence_number_for_group()
    return backend


class MixedGroup(Group):
    """Passes each call to the group that serves its tensors' device.

    It calls that group itself: calls left to fall through the C++ base class can deadlock.
    """

    def __init__(
        self,
        comm: tw.Communicator,
        identity: Identity,
        job: Job | None,
        others: dict[str, dist.ProcessGroup],
    ) -> None:
        super().__init__(comm, identity, job)
        self._others = others
        for device, group in others.items():
            if type(group) is dist.ProcessGroup:
                # For torch's C++ code, which looks up the backend for a device here.
                backend = group._get_backend(torch.device(device))
                self._register_backend(torch.device(device), _backend_type(backend.name()), backend)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in (*self._identity.devices, *self._others)]

    def _get_backend(self, device: torch.device) -> Any:
        other = self._others.get(device.type)
        return super()._get_backend(device) if other is None else other._get_backend(device)

    def split_group(self, *_: Any, **__: Any) -> Group:
        raise RuntimeError("a group that has another backend too cannot be split or merged")

    merge_remote_group = split_group


def device_type(arguments: Iterable[Any]) -> str | None:
    for argument in arguments:
        if isinstance(argument, torch.device):
            return argument.type
        if isinstance(argument, list | tuple):
            if found := device_type(argument):
                return found
        elif isinstance(getattr(argument, "device", None), torch.device):
            return str(argument.device.type)  # of a tensor, or of a barrier's options
    return None


def _routed(name: str) -> Callable[..., Any]:
    ours = getattr(Group, name)

    def method(self: MixedGroup, *args: Any, **kwargs: Any) -> Any:
        other = self._others.get(device_type((*args, *kwargs.values())) or "")
        return (
            ours(self, *args, **kwargs) if other is None else getattr(other, name)(*args, **kwargs)
        )

    return method


def _sent_to_all(name: str) -> Callable[..., None]:
    ours = getattr(Group, name)

    def method(self: MixedGroup, *args: Any, **kwargs: Any) -> None:
        for group in set(self._others.values()):
            getattr(group, name)(*args, **kwargs)
        ours(self, *args, **kwargs)

    return method


for _name in {*CALLS, "_start_coalescing", "_end_coalescing"} & {*vars(dist.ProcessGroup)}:
    setattr(MixedGroup, _name, _routed(_name))
for _name in ["_set_group_name", "_set_group_desc", "set_timeout", "shutdown", "abort"]:
    setattr(MixedGroup, _name, _sent_to_all(_name))
opaque(MixedGroup)
