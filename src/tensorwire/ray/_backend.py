"""The `ray.util.collective` backend. Ray passes each tensor, or list of them, in a list of one."""

from typing import Any

import ray
from ray.util.collective import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup

import tensorwire as tw
from tensorwire.lowlevel import Fit, Op, job_id, set_fit
from tensorwire.ray._jobs import Job
from tensorwire.ray._store import RayStore

NAME = "TENSORWIRE"
_TIMEOUT_SECONDS = 1800.0  # That of Ray's Gloo group. Ray passes none to other backends.
_OPS: dict[str, Op] = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}


def register() -> None:
    register_collective_backend(NAME, CollectiveGroup)


class CollectiveGroup(BaseGroup):  # type: ignore[misc]
    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        # Jobs on one cluster may use the same name, unless they chose to share a namespace.
        with RayStore(ray.get_runtime_context().namespace) as store:
            self._comm = tw.init(rank, world_size, store, name=group_name, timeout=_TIMEOUT_SECONDS)
        set_fit(self._comm, Fit.SAME_COUNT, False)
        self._job = Job(job_id(self._comm), self._comm)

    @classmethod
    def backend(cls) -> str:
        return NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._job.close()

    def send(self, tensors: list[Any], options: Any) -> None:
        self._comm.send(_only(tensors), options.dst_rank)

    def recv(self, tensors: list[Any], options: Any) -> None:
        self._comm.recv_into(_only(tensors), options.src_rank)

    def barrier(self, options: Any = None) -> None:
        self._comm.barrier()

    def broadcast(self, tensors: list[Any], options: Any = None) -> None:
        self._comm.broadcast_into(_only(tensors), _root(options))

    def allreduce(self, tensors: list[Any], options: Any = None) -> None:
        self._comm.all_reduce(_only(tensors), _op(options))

    def reduce(self, tensors: list[Any], options: Any = None) -> None:
        self._comm.reduce(_only(tensors), _root(options), _op(options))

    def allgather(self, outputs: list[Any], tensors: list[Any], options: Any = None) -> None:
        self._comm.all_gather_into(_only(outputs), _only(tensors))

    def reducescatter(self, outputs: list[Any], parts: list[Any], options: Any = None) -> None:
        self._comm.reduce_scatter_into(_only(outputs), _only(parts), _op(options))


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the tensorwire backend takes one tensor from a rank, not {len(items)}")
    return items[0]


def _root(options: Any) -> int:
    return 0 if options is None else options.root_rank


def _op(options: Any) -> Op:
    if options is None:
        return "sum"
    if not isinstance(options.reduceOp, ray.util.collective.types.ReduceOp):
        raise TypeError(f"op must be a ray.util.collective.types.ReduceOp: {options.reduceOp!r}")
    return _OPS[options.reduceOp.name]
