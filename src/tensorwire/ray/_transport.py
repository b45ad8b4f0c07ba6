"""The transport for tensors passed between actor tasks.

It is what Ray calls one-sided: the receiver asks a thread in the producer for the tensors. That
saves a Ray task for each transfer, and whoever submits the tasks need not know of the group.
"""

import contextlib
import importlib.util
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
from tensorwire.lowlevel import DEFAULT, Timeout
from tensorwire.ray import _aliases, _jobs
from tensorwire.ray._backend import NAME
from tensorwire.ray._jobs import ASKING_TAG, Job
from tensorwire.ray._service import FetchService


def register() -> None:
    if importlib.util.find_spec("torch"):
        import torch

        register_tensor_transport(NAME, ["cpu"], Transport, torch.Tensor)


@dataclass
class Location(TensorTransportMetadata):  # type: ignore[misc]
    tensor_meta: list[tuple[Any, Any]]
    tensor_device: str = "cpu"
    producer: dict[str, int | str] = field(default_factory=dict)
    """Its member id, or else its alias, in each job that it has joined."""


class _Fetch(FetchRequest):  # type: ignore[misc]
    """One object on its way here. It advances by itself."""

    def __init__(
        self, object_id: str, comm: tw.Communicator, source: int, tag: int, out: list[Any] | None
    ) -> None:
        super().__init__(object_id, out)
        self._comm, self._origin = comm, (source, tag)
        # First, so that buffers which are refused leave no answer waiting here for ever.
        self.request = comm.irecv(source, tag) if out is None else comm.irecv_into(out, source, tag)
        try:
            comm.send((object_id, tag), source, ASKING_TAG)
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

    def extract_tensor_transport_metadata(self, object_id: str, tensors: list[Any]) -> Location:
        self._offered[object_id] = tensors
        jobs = self._serve_in_every_job()
        devices = {tensor.device.type for tensor in tensors} - {"cpu"}
        return Location(
            [(tensor.shape, tensor.dtype) for tensor in tensors],
            min(devices, default="cpu"),
            {job.id: job.own_id(job.comm) for job in jobs},
        )

    def fetch_multiple_tensors(
        self,
        object_id: str,
        location: Location,
        metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        if not location.tensor_meta:
            return FetchRequest(object_id, [])
        job, group, source = _route_to(location)
        return _Fetch(object_id, group, source, next(job.answer_tags), target_buffers)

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

    def _match_services_to(self, jobs: dict[str, Job]) -> list[Job]:
        for job in jobs.values():
            if job.id not in self._services:  # Each is kept at once, in case the next fails.
                self._services[job.id] = FetchService(job, self._offered)
        self._services = {job_id: self._services[job_id] for job_id in jobs}
        return [*jobs.values()]

    def _serve_in_every_job(self) -> list[Job]:
        with self._lock:
            return self._match_services_to(_jobs.joined())


def _route_to(location: Location) -> tuple[Job, tw.Communicator, int]:
    """The newest job that has the producer in it, its transfer group, and the producer's rank."""
    jobs = _jobs.joined()
    shared = [jobs[job_id] for job_id in reversed(location.producer) if job_id in jobs]
    if not shared:
        raise tw.Error(
            "this process is not connected to the actor that made these tensors. Call "
            "tensorwire.ray.connect() on both before the task that makes them, or use "
            "ray.get(ref, _use_object_store=True)"
        )
    for job in shared:
        group = job.transfer_group()
        if (rank := _rank_of(location.producer[job.id], job, group)) is not None:
            return job, group, rank
    raise tw.Error(
        "the process that made these tensors is not in this actor's communicator: it has died "
        "or left, or one of the two actors was restarted and has yet to regroup()"
    )


def _rank_of(producer: int | str, job: Job, group: tw.Communicator) -> int | None:
    if producer == job.alias:
        return group.rank
    if not job.is_admitted(group):  # Its ids are not yet the job's.
        return None
    member_id = _aliases.resolve(job.id, producer) if isinstance(producer, str) else producer
    member_ids = lowlevel.member_ids(group)
    return member_ids.index(member_id) if member_id in member_ids else None
