"""Serves the groups of programs that build a `ProcessGroupGloo` themselves.

They go on to register it with a plain `ProcessGroup`, which C++ allows only for a backend of its
own. So such a group is adopted instead: Python's lookups of its members lead to ours, and C++
reaches us through the operators' kernels.
"""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ProcessGroupGloo, Store, _ProcessGroupWrapper

from tensorwire.lowlevel import close_when_dropped
from tensorwire.torch import _boxed_ops, _kernels, _operators
from tensorwire.torch._backend_object import BackendObject
from tensorwire.torch._calls import CALLS
from tensorwire.torch._group import Group, Identity, join
from tensorwire.torch._job import Job
from tensorwire.torch._mixed import device_type

RECONFIGURED = "in a group that can be reconfigured"
_DEVICES = "cpu", "cuda"
_TYPES = dist.ProcessGroup.BackendType
# Of an adopted group's members, these concern the backend for one device, all of its backends, and
# its default backend.
_BY_DEVICE = [*CALLS, "_get_backend", "get_backend", "monitored_barrier"]
_FOR_ALL = ["abort", "shutdown", "set_timeout", "_set_group_name", "_set_group_desc"]
_BY_DEFAULT = [
    *("name", "group_name", "group_desc", "_get_backend_name", "split_group"),
    *("merge_remote_group", "_has_hooks", "_backend_id", "use_pg_for_symm_mem_rendezvous"),
    *("_set_sequence_number_for_group", "_get_sequence_number_for_group"),
]

_thread = threading.local()
_adopted: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()
_register_backend = dist.ProcessGroup._register_backend
_set_default_backend = dist.ProcessGroup._set_default_backend
_native_name = dist.ProcessGroup.name
_native_devices = vars(dist.ProcessGroup)["_device_types"].__get__


# A torch that lets Python make a backend may ask a group's default one even for its size.
_CAN_MAKE_BACKENDS = "rank" in (Backend.__init__.__doc__ or "")
_placeholders: weakref.WeakKeyDictionary[Group, Backend] = weakref.WeakKeyDictionary()


class _Placeholder(Backend):
    """It knows its rank and size. Any call that reached it would raise."""


def _other_devices(adopted: dist.ProcessGroup) -> list[torch.device]:
    ours = _operators.served[adopted][1]
    return [device for device in _native_devices(adopted) if device.type not in ours]


def install() -> None:
    ProcessGroupGloo.__new__ = staticmethod(_new_backend)  # type: ignore[method-assign]
    _ProcessGroupWrapper.__new__ = staticmethod(_new_wrapper)  # type: ignore[method-assign]
    dist.ProcessGroup._register_backend = _register_or_adopt  # type: ignore[method-assign]
    dist.ProcessGroup._set_default_backend = _set_default  # type: ignore[method-assign]


@functools.cache
def say_gloo_is_kept(where: str) -> None:
    logging.getLogger("tensorwire").warning("tensorwire cannot replace gloo %s", where)


@contextlib.contextmanager
def keeping_gloo(where: str) -> Iterator[None]:
    before, _thread.keeps_gloo = getattr(_thread, "keeps_gloo", None), where
    try:
        yield
    finally:
        _thread.keeps_gloo = before


def _new_backend(cls: type, *args: Any, **kwargs: Any) -> Any:
    where = getattr(_thread, "keeps_gloo", None)
    if cls is not ProcessGroupGloo:
        where = f"in {cls.__qualname__}, a subclass of ProcessGroupGloo"
    elif not _boxed_ops.CAN_READ_OTHERS:
        where = where or f"in a ProcessGroupGloo that is built by hand on torch {torch.__version__}"
    if where is None and (backend := _build(*args, **kwargs)):
        return backend
    say_gloo_is_kept(where or RECONFIGURED)
    return Backend.__new__(cls)


def _new_wrapper(cls: type, *args: Any, **kwargs: Any) -> Any:
    """It makes a backend check its collectives, which ours do anyway."""
    wrapped = args[0] if args else kwargs.get("backend")
    return wrapped if type(wrapped) is BackendObject else Backend.__new__(cls)


def _build(
    store: Store,
    rank: int,
    size: int,
    timeout: Any = None,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> Any:
    if isinstance(timeout, Backend.Options):  # Either may come fourth.
        options = timeout
    if enable_reconfigure or getattr(options, "enable_reconfigure", False):
        return None
    timeout = options._timeout if options else timeout or dist.constants.default_pg_timeout
    limit = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    comm = join(store, int(rank), int(size), "torch-gloo", limit)
    identity = Identity(options.group_name if options else "", store, limit, _DEVICES)
    group = Group(comm, identity, Job(comm))
    group._options = options
    group._stand_in_for("gloo")
    close_when_dropped(comm, group)
    return group._backend_object()


def _register_or_adopt(
    self: dist.ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
) -> None:
    if type(backend) is not BackendObject:
        return _register_backend(self, device, backend_type, backend)
    _redirect_members()
    group = _adopted.setdefault(self, backend._group)
    if _CAN_MAKE_BACKENDS:
        placeholder = _placeholders.setdefault(group, _Placeholder(group.rank(), group.size()))
        _register_backend(self, device, _TYPES.UNDEFINED, placeholder)
    if _native_name(self) == "gloo":
        _set_default(self, _TYPES.GLOO)
    _, devices = _operators.served.get(self, (None, ()))
    _operators.served[self] = group._runner, [*dict.fromkeys([*devices, device.type])]
    if device.type in _DEVICES:
        _operators.register(device.type)
        _kernels.register(device.type)


def _set_default(self: dist.ProcessGroup, backend_type: Any) -> None:
    """Where the default is gloo, DDP's C++ looks for gloo's own object."""
    is_ours = backend_type == _TYPES.GLOO and self in _adopted
    _set_default_backend(self, _TYPES.UNDEFINED if is_ours else backend_type)


@functools.cache
def _redirect_members() -> None:
    for name in {*_BY_DEVICE, *_FOR_ALL, *_BY_DEFAULT, "_device_types", "boxed"}:
        if original := vars(dist.ProcessGroup).get(name):
            kind = _RedirectedProperty if isinstance(original, property) else _Redirected
            setattr(dist.ProcessGroup, name, kind(name, original))


def _keeping_alive(adopted: dist.ProcessGroup, boxed: Any) -> Any:
    """The adoption lasts as long as the Python object, which the box alone would let go of."""
    weakref.finalize(boxed, id, adopted).atexit = False
    return boxed


class _Redirected:
    """A descriptor, and not a wrapper, so that other groups' members still count as C++'s own."""

    def __init__(self, name: str, original: Any) -> None:
        self._name, self._original = name, original

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        group = None if instance is None else _adopted.get(instance)
        if group is None:
            return self._original.__get__(instance, owner)
        if self._name == "boxed":
            return lambda: _keeping_alive(instance, self._original.__get__(instance, owner)())
        devices, others = _operators.served[instance][1], _other_devices(instance)
        if self._name == "_device_types":
            return [*map(torch.device, devices), *others]
        if others and self._name in _BY_DEFAULT and _native_name(instance) != "undefined":
            return self._original.__get__(instance, owner)
        ours = getattr(group, self._name)
        if self._name in _BY_DEFAULT or (not others and not self._name.endswith("get_backend")):
            return ours
        theirs = self._original.__get__(instance, owner)

        def method(*args: Any, **kwargs: Any) -> Any:
            if self._name in _FOR_ALL:
                theirs(*args, **kwargs)
            elif (device_type((*args, *kwargs.values())) or "cpu") not in devices:
                return theirs(*args, **kwargs)
            return ours(*args, **kwargs)

        return method


class _RedirectedProperty(_Redirected):
    def __set__(self, instance: Any, value: Any) -> None:
        if instance in _adopted and not _other_devices(instance):
            setattr(_adopted[instance], self._name, value)
        else:
            self._original.__set__(instance, value)
