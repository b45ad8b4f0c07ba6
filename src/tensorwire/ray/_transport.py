"""The transport for tensors passed between actor tasks.

It is what Ray calls one-sided: the receiver asks a thread in the producer for the tensors. That
saves a Ray task for each transfer, and whoever submits the tasks need not know of the group.
"""

import contextlib
import importlib.util
import time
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
from tensorwire.ray import _jobs
from tensorwire.ray._backend import NAME
from tensorwire.ray._jobs import Job
from tensorwire.ray._line import ASKING_TAG, PROCESS_ID, Line

_RESUME_SECONDS = 0.05


def register() -> None:
    if importlib.util.find_spec("torch"):
        import torch

        register_tensor_transport(NAME, ["cpu"], Transport, torch.Tensor)


@dataclass
class _Location(TensorTransportMetadata):  # type: ignore[misc]
    tensor_meta: list[tuple[Any, Any]]
    tensor_device: str = "cpu"
    producer: str = ""
    founding_ranks: dict[str, int | None] = field(default_factory=dict)
    """The producer's rank before any regroup, if it had one, in each job that it has joined."""


class FetchService:
    """Answers those who ask for tensors in one job, whatever its members and ranks become."""

    def __init__(self, job: Job, offered: dict[str, list[Any]]) -> None:
        self._job, self._offered = job, offered
        Daemon("tensorwire-ray", self._serve).start()

    def _serve(self) -> None:
        while not self._job.has_left:
            try:
                despite_shortage(self._serve_one)
            except (tw.ClosedError, tw.PeerLostError):  # A regroup can mend both.
                time.sleep(_RESUME_SECONDS)

    def _serve_one(self) -> None:
        comm = self._job.line().comm
        (object_id, tag), status = comm.recv_from(tag=ASKING_TAG, timeout=None)
        with contextlib.suppress(tw.PeerLostError):
            despite_shortage(self._answer, comm, object_id, status.source, tag)

    def _answer(self, comm: tw.Communicator, object_id: str, rank: int, tag: int) -> None:
        """Send the tensors, or a text that says why not."""
        try:
            comm.isend(self._offered.get(object_id, "it was freed"), rank, tag)
        except (TypeError, ValueError, MemoryError) as error:
            comm.isend(str(error), rank, tag)


class _Fetch(FetchRequest):  # type: ignore[misc]
    """One object on its way here. It advances by itself."""

    def __init__(self, object_id: str, line: Line, source: int, out: list[Any] | None) -> None:
        super().__init__(object_id, out)
        comm, tag = line.comm, next(line.tags)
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

    def extract_tensor_transport_metadata(self, object_id: str, tensors: list[Any]) -> _Location:
        self._offered[object_id] = tensors
        jobs = self._serve_in_every_job()
        devices = {tensor.device.type for tensor in tensors} - {"cpu"}
        return _Location(
            [(tensor.shape, tensor.dtype) for tensor in tensors],
            min(devices, default="cpu"),
            PROCESS_ID,
            {job.id: job.founding_rank for job in jobs},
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
        line, source = _route_to(location)
        return _Fetch(object_id, line, source, target_buffers)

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

    def _serve_in_every_job(self) -> list[Job]:
        with self._lock:
            jobs = _jobs.joined()
            for job in jobs.values():
                if job.id not in self._services:  # Each is kept at once, in case the next fails.
                    self._services[job.id] = FetchService(job, self._offered)
            self._services = {job_id: self._services[job_id] for job_id in jobs}
        return [*jobs.values()]


def _route_to(location: _Location) -> tuple[Line, int]:
    """The newest line that has the producer on it, and its rank there."""
    jobs = _jobs.joined()
    problem = tw.Error(
        "this process is not connected to the actor that made these tensors. Call "
        "tensorwire.ray.connect() on both before the task that makes them, or use "
        "ray.get(ref, _use_object_store=True)"
    )
    for job_id, rank in reversed(location.founding_ranks.items()):
        if job_id not in jobs:
            continue
        try:
            line = jobs[job_id].line()
        except tw.ClosedError as error:
            problem = tw.ClosedError(f"cannot ask for these tensors: {error}")
            continue
        if not jobs[job_id].has_founding_ranks(line):
            rank = line.rank_of(location.producer)
        if rank is not None:
            return line, rank
        problem = tw.Error(
            "the process that made these tensors is not in this actor's communicator: it has died "
            "or left, or one of the two actors was restarted and has yet to regroup()"
        )
    raise problem
