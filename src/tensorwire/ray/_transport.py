"""The transport for tensors passed between actor tasks.

It is what Ray calls one-sided: the receiver asks a thread in the producer for the tensors. That
saves a Ray task for each transfer, and whoever submits the tasks need not know of the group.
"""

import contextlib
import importlib.util
import itertools
import threading
from dataclasses import dataclass, field
from typing import Any

from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import DEFAULT, Daemon, Timeout, despite_shortage
from tensorwire.ray import _joining
from tensorwire.ray._backend import NAME

_ASKING_TAG = 0  # Each answer has a tag of its own, above this.


def register() -> None:
    if importlib.util.find_spec("torch"):
        import torch

        register_tensor_transport(NAME, ["cpu"], Transport, torch.Tensor)


@dataclass
class _Location(TensorTransportMetadata):  # type: ignore[misc]
    tensor_meta: list[tuple[Any, Any]]
    tensor_device: str = "cpu"
    ranks: dict[str, int] = field(default_factory=dict)
    """The producer's rank in each job that it has joined."""


class FetchService:
    """Where the members of one communicator ask each other for tensors, apart from its messages."""

    def __init__(self, parent: tw.Communicator, offered: dict[str, list[Any]]) -> None:
        self.tags = itertools.count(_ASKING_TAG + 1)
        self._offered = offered
        self._server: threading.Thread | None = None
        # Last, since a group that is lost to a failure would be made again under another number.
        self.comm = parent.group(range(parent.size), "tensors between Ray tasks")

    def open(self) -> None:
        if self._server is None:
            server = Daemon("tensorwire-ray", self._serve)
            server.start()
            self._server = server

    def _serve(self) -> None:
        with contextlib.suppress(tw.ClosedError, tw.PeerLostError):
            while True:
                (object_id, tag), status = despite_shortage(
                    self.comm.recv_from, tag=_ASKING_TAG, timeout=None
                )
                with contextlib.suppress(tw.PeerLostError):
                    despite_shortage(self._answer, object_id, status.source, tag)

    def _answer(self, object_id: str, rank: int, tag: int) -> None:
        """Send the tensors, or a text that says why not."""
        try:
            self.comm.isend(self._offered.get(object_id, "it was freed"), rank, tag)
        except (TypeError, ValueError, MemoryError) as error:
            self.comm.isend(str(error), rank, tag)


class _Fetch(FetchRequest):  # type: ignore[misc]
    """One object on its way here. It advances by itself."""

    def __init__(
        self, object_id: str, service: FetchService, source: int, out: list[Any] | None
    ) -> None:
        super().__init__(object_id, out)
        comm, tag = service.comm, next(service.tags)
        self._comm, self._origin = comm, (source, tag)
        # First, so that buffers which are refused leave no answer waiting here for ever.
        self.request = comm.irecv(source, tag) if out is None else comm.irecv_into(out, source, tag)
        try:
            comm.send((object_id, tag), source, _ASKING_TAG)
        except BaseException:
            self.request.cancel()
            raise

    def finish(self, timeout: Timeout) -> list[Any]:
        try:
            answer: Any = lowlevel.wait_or_withdraw(self.request, timeout)
        except tw.MismatchError:
            if not isinstance(answer := self._comm.recv(*self._origin), str):
                raise
        except BaseException:
            with contextlib.suppress(tw.Error):
                self._comm.irecv(*self._origin)  # A late answer must not wait here for ever.
            raise
        if isinstance(answer, str):
            source = self._origin[0]
            raise tw.Error(f"rank {source} cannot send the object {self.obj_id}: {answer}")
        return list(answer if self.tensors is None else self.tensors)


class Transport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process."""

    def __init__(self) -> None:
        self._offered: dict[str, list[Any]] = {}
        self._awaited: dict[tw.Request[Any], str] = {}
        self._services: dict[str, FetchService] = {}
        self._lock = lowlevel.new_lock()

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True  # Otherwise Ray kills both actors after a failure.

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(self, *actors_and_backend: object) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, object_id: str, tensors: list[Any]) -> _Location:
        self._offered[object_id] = tensors
        with self._lock:
            services = self._current_services()
            for service in services.values():
                service.open()
        devices = {tensor.device.type for tensor in tensors} - {"cpu"}
        return _Location(
            [(tensor.shape, tensor.dtype) for tensor in tensors],
            min(devices, default="cpu"),
            {job: service.comm.rank for job, service in services.items()},
        )

    def fetch_multiple_tensors(
        self,
        object_id: str,
        location: _Location,
        metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        if not location.tensor_meta:
            return FetchRequest(object_id, [])
        service, source = self._route_to(location)
        return _Fetch(object_id, service, source, target_buffers)

    def wait_fetch_complete(self, fetch: FetchRequest, timeout: float = -1) -> list[Any]:
        if not isinstance(fetch, _Fetch):
            return []
        self._awaited[fetch.request] = fetch.obj_id
        try:
            return fetch.finish(DEFAULT if timeout < 0 else timeout)
        finally:
            del self._awaited[fetch.request]

    def recv_multiple_tensors(self, *arguments: Any, **keywords: Any) -> list[Any]:
        return self.wait_fetch_complete(self.fetch_multiple_tensors(*arguments, **keywords))

    def send_multiple_tensors(self, *arguments: object) -> None:
        raise NotImplementedError("Ray does not call this for a one-sided transport")

    def garbage_collect(self, object_id: str, *description: object) -> None:
        self._offered.pop(object_id, None)

    def abort_transport(self, object_id: str, metadata: object) -> None:
        for request, wanted in self._awaited.copy().items():
            if wanted == object_id:
                request.cancel()

    def _route_to(self, location: _Location) -> tuple[FetchService, int]:
        with self._lock:
            services = self._current_services()
        for job, rank in reversed(location.ranks.items()):
            if job in services:
                return services[job], rank
        raise tw.Error(
            "this process is not connected to the actor that made these tensors. Call "
            "tensorwire.ray.connect() on both before the task that makes them, or use "
            "ray.get(ref, _use_object_store=True)"
        )

    def _current_services(self) -> dict[str, FetchService]:
        jobs = {lowlevel.job_id(comm): comm for comm in _joining.joined()}
        for job, comm in jobs.items():
            if job not in self._services:  # Each is kept at once, in case the next one fails.
                self._services = self._services | {job: FetchService(comm, self._offered)}
        self._services = {job: self._services[job] for job in jobs}
        return self._services
