"""The process group: its identity, its lifetime, and the short way for sends and receives."""

# mypy: disable-error-code="override"
import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import PrefixStore, Store, _allow_inflight_collective_as_graph_input
from torch.autograd import profiler

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import TORCH_LENIENT, Fit, wait_or_withdraw
from tensorwire.torch import _operators
from tensorwire.torch._arguments import seconds
from tensorwire.torch._backend_object import BackendObject
from tensorwire.torch._calls import CALLS
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._job import Job
from tensorwire.torch._methods import group_method, run_in_full
from tensorwire.torch._monitored_barrier import MonitoredBarrier
from tensorwire.torch._profiling import profiled
from tensorwire.torch._runner import Runner
from tensorwire.torch._transfers import NOT_YET, RECV, SEND
from tensorwire.torch._work import Finished, Transfer

NAME = "tensorwire"
# Making a `Work` takes longer than a small send, so all that are over at once share this one.
_SENT = Finished(SEND, [], 0, 0)


class Identity(NamedTuple):
    name: str
    store: Store
    timeout: float
    devices: Sequence[str]
    global_ranks: Sequence[int] = ()


def join(store: Store, rank: int, size: int, name: str, timeout: float) -> tw.Communicator:
    try:
        return tw.init(rank, size, store, name=name, timeout=timeout)
    except tw.TimeoutError as error:
        error.add_note("A rank that uses gloo itself never comes. Every member needs tensorwire.")
        raise


class Group(dist.ProcessGroup):
    use_pg_for_symm_mem_rendezvous = False
    supports_abort_hooks = supports_reconfigure = supports_window = False

    def __init__(self, comm: tw.Communicator, identity: Identity, job: Job | None = None) -> None:
        """`job` is closed with this group. `comm` is its communicator, or a group of that."""
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        lowlevel.set_fit(comm, Fit.AT_MOST if TORCH_LENIENT.read() else Fit.SAME_COUNT, True)
        lowlevel.set_version_bumps(comm, True, False)
        self._comm, self._job = comm, job
        self._runner = Runner(comm, identity.timeout)
        self._rank, self._size = comm.rank, comm.size
        self._identity = identity
        self._name, self._description = identity.name, ""
        self._backend_name = NAME
        self._backend: weakref.ref[BackendObject] | None = None
        self._options: Any = None
        self._monitor = MonitoredBarrier(comm)
        _operators.served[self] = self._runner, identity.devices

    def _stand_in_for(self, backend: str) -> None:
        self._backend_name = backend
        lowlevel.set_version_bumps(self._comm, False, False)

    # A small message spends most of its time in Python, so the usual case is tested for first.
    # A bad argument has no effect, and is explained when the full way meets it again.

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if (
            type(tensors) is list
            and len(tensors) == 1
            and type(tensors[0]) is Tensor
            and not (profiler._is_profiler_enabled or _len_torch_dispatch_stack())
        ):
            try:
                request = self._comm.isend(tensors[0], dstRank, tag)
            except (ValueError, TypeError):
                pass
            else:
                self._runner.transfers += 1
                if request.status is not None:
                    return _SENT
                try:
                    return Transfer(SEND, request, [], self._runner.timeout, self._comm)
                except MemoryError:
                    if request.cancel():
                        raise
                wait_or_withdraw(request, self._runner.timeout)  # It has committed.
                return _SENT
        return run_in_full(self, CALLS["send"], (tensors, dstRank, tag), {})

    def recv(self, tensors: list[Tensor], srcRank: Any, tag: int) -> dist.Work:
        if (
            type(tensors) is list
            and len(tensors) == 1
            and type(tensors[0]) is Tensor
            and not (profiler._is_profiler_enabled or _len_torch_dispatch_stack())
            and not _allow_inflight_collective_as_graph_input()
        ):
            runner = self._runner
            work = Transfer(RECV, NOT_YET, [*tensors], runner.timeout, runner.comm)
            try:
                work._request = runner.comm.irecv_into(tensors[0], srcRank, tag)
            except (ValueError, TypeError):
                pass
            else:
                runner.transfers += 1
                return work
        return run_in_full(self, CALLS["recv"], (tensors, srcRank, tag), {})

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every missing rank is named, since asking about the rest then takes no time."""
        usual = self._runner.timeout
        with profiled("monitored_barrier"):
            self._monitor.pass_through(seconds(timeout) or usual, usual, _collectives_so_far)

    def set_timeout(self, timeout: timedelta | float) -> None:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        self._runner.timeout = timeout.total_seconds()
        if self._options is not None:
            self._options._timeout = timeout

    def shutdown(self) -> None:
        """In a handler, as after a failed `with` block, the peers may never take what is left."""
        is_handling = lowlevel.is_failure(sys.exception())
        for comm in (*self._monitor.communicators, self._job or self._comm):
            lowlevel.close_after_failure(comm) if is_handling else comm.close()

    def abort(self) -> None:
        for comm in (self._job or self._comm, *self._monitor.communicators):
            comm.abort()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "Group | None":
        members = [*map(int, ranks)]
        if self._rank not in members:
            return None
        name = group_name or f"{self._name}:split:{members}"
        known = self._identity.global_ranks or range(self._size)
        identity = Identity(
            name,
            PrefixStore(f"{name}/", self._identity.store),
            seconds(timeout) or self._runner.timeout,
            self._identity.devices,
            [known[member] for member in members],
        )
        group = self._derived(self._comm.group(members, "split"), identity)
        group._set_group_desc(group_desc or f"{self._description}:split")
        return group

    def merge_remote_group(
        self,
        store: Store,
        size: int,
        timeout: timedelta = dist.constants.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "Group":
        """Ranks are numbered as they come."""
        rank = (store.add("tensorwire/merged", 1) - 1) % size
        group = self._merged(store, rank, size, timeout, group_name or f"{self._name}:merge")
        group._set_group_desc(group_desc or f"{self._description}:merge")
        return group

    def _merged(self, store: Store, rank: int, size: int, timeout: timedelta, name: str) -> "Group":
        limit = seconds(timeout) or self._runner.timeout
        comm = join(store, rank, size, "torch-merged", limit)
        group = self._derived(comm, Identity(name, store, limit, self._identity.devices), Job(comm))
        lowlevel.close_when_dropped(comm, group)
        return group

    def _derived(
        self, comm: tw.Communicator, identity: Identity, job: Job | None = None
    ) -> "Group":
        group = Group(comm, identity, job)
        if self._backend_name != NAME:
            group._stand_in_for(self._backend_name)
        return group

    def boxed(self) -> Any:
        """Whoever asks for this is about to call an operator."""
        for device in self._identity.devices:
            _operators.register(device)
        return super().boxed()

    # The base class would look for what follows in a C++ backend, and there is none.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        """Never "gloo", or DDP's C++ would look for gloo's own object."""
        return NAME

    name = getBackendName

    def _get_backend_name(self) -> str:
        return self._backend_name

    def get_group_store(self) -> Store:
        return self._identity.store

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    def _get_sequence_number_for_group(self) -> int:
        return self._runner.collectives + self._runner.transfers

    def _has_hooks(self) -> bool:
        return False

    def register_pre_hook(self, hook_id: int, hook: Any) -> None:
        raise RuntimeError("tensorwire's collectives cannot call torch's pre and post hooks")

    register_post_hook = register_pre_hook

    def _backend_id(self, backend_type: Any) -> int:
        return id(self._runner)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in self._identity.devices]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type not in self._identity.devices:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self._backend_object()

    def _backend_object(self) -> BackendObject:
        backend = self._backend() if self._backend else None
        if backend is None:
            self._backend = weakref.ref(backend := BackendObject(self))
        return backend


def _collectives_so_far() -> dict[str, int]:
    groups = [one for one in [*dist.distributed_c10d._world.pg_names] if isinstance(one, Group)]
    return {f"{g.group_name} {g._identity.global_ranks}": g._runner.collectives for g in groups}


for _name, _call in CALLS.items():
    if _name not in vars(Group):
        setattr(Group, _name, group_method(_call))
opaque(Group)
