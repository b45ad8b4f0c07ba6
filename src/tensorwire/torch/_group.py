"""The process group: its identity, its lifetime, and sends and receives."""

# mypy: disable-error-code="override"
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.autograd import profiler

import tensorwire as tw
from tensorwire.lowlevel import TORCH_LENIENT, Fit, set_fit, wait_or_withdraw
from tensorwire.torch._arguments import only, seconds
from tensorwire.torch._collective_methods import CollectiveMethods
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._monitored_barrier import MonitoredBarrier
from tensorwire.torch._profiling import profiled
from tensorwire.torch._work import Finished, Transfer

NAME = "tensorwire"
# Making a `Work` takes longer than a small send, so all that are over at once share this one.
_SENT = Finished([])
_NOT_YET: Any = None


@opaque
class Group(CollectiveMethods):
    # Torch asks these of what `_get_backend` returns.
    supports_coalescing = supports_splitting = supports_time_estimate = False

    def __init__(self, comm: tw.Communicator, options: Any, devices: list[str]) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        set_fit(comm, Fit.AT_MOST if TORCH_LENIENT.read() else Fit.SAME_COUNT, True)
        self._comm = comm
        self._rank, self._size = comm.rank, comm.size
        self._timeout = options.timeout.total_seconds()
        self._store: Store = options.store
        self._devices = devices
        self._name: str = options.group_id
        self._description = ""
        self._sparse_sums = WeakValueDictionary()
        self._monitor = MonitoredBarrier(comm)

    # A small message spends most of its time in Python, so the usual case is tested for first.

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if len(tensors) == 1 and type(tensors[0]) is Tensor and not profiler._is_profiler_enabled:
            request = self._comm.isend(tensors[0], dstRank, tag)
            try:
                return Transfer(request, [], self._timeout) if request.status is None else _SENT
            except MemoryError:
                if request.cancel():
                    raise
            wait_or_withdraw(request, self._timeout)  # It has committed, so it must succeed.
            return _SENT
        with profiled("send"):
            work = Transfer(_NOT_YET, [], self._timeout)
            work._request = self._comm.isend(only(tensors), dstRank, tag)
            return work

    def recv(self, tensors: list[Tensor], srcRank: Any, tag: int) -> dist.Work:
        # First, so that a `MemoryError` leaves no receive behind to swallow a message.
        work = Transfer(_NOT_YET, tensors, self._timeout)
        if len(tensors) == 1 and type(tensors[0]) is Tensor and not profiler._is_profiler_enabled:
            work._request = self._comm.irecv_into(tensors[0], srcRank, tag)
            return work
        with profiled("recv"):
            work._request = self._comm.irecv_into(only(tensors), srcRank, tag)
            return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, tw.ANY, tag)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every missing rank is named, since asking about the rest then takes no time."""
        with profiled("monitored_barrier"):
            self._monitor.pass_through(seconds(timeout) or self._timeout, self._timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._monitor.close()
        self._comm.close()

    def abort(self) -> None:
        self._comm.abort()
        self.shutdown()

    # The base class would look for what follows in a C++ backend, and there is none.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Store:
        return self._store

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

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in self._devices]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type not in self._devices:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self
