"""Paddle's `ProcessGroupGloo`, with calls that really are asynchronous when asked to be.

group = tensorwire.compat.paddle.ProcessGroup.create(store, rank, world_size)
"""

import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import numpy as np

import tensorwire as tw
from tensorwire import lowlevel, stores
from tensorwire.lowlevel import DEFAULT, Fit, Op, prepare

lowlevel.require("paddle", "paddle", __name__)

__all__ = ["ProcessGroup", "Task"]

_OPS: tuple[Op, ...] = ("sum", "max", "min", "prod", "mean")  # By Paddle's numbers.


class Task:
    """One call. With `sync_op=False` it runs by itself: leave its tensors alone until it ends."""

    def __init__(self, group: "ProcessGroup", request: tw.Request[Any] | None) -> None:
        self._group = group  # Dropping it would close the connections.
        self._request = request

    def wait(self, timeout: timedelta | float = timedelta(0)) -> bool:
        """Raise if the call failed. A timeout only stops the waiting; zero means the group's."""
        if self._request is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            self._request.wait(seconds or DEFAULT)
        return True

    def synchronize(self) -> None:
        """`wait`, with the group's timeout."""
        self.wait()

    def is_completed(self) -> bool:
        """Whether the call has finished or failed."""
        return self._request is None or self._request.done()

    def is_sync(self) -> bool:
        """Whether the call was a blocking one."""
        return self._request is None


class ProcessGroup:
    """Made by `create`. It also serves as the `pg` of a `paddle.distributed` group."""

    def __init__(self, comm: tw.Communicator) -> None:
        self._comm = comm
        lowlevel.set_fit(comm, Fit.SAME_COUNT, False)
        lowlevel.close_when_dropped(comm, self)

    @classmethod
    def create(
        cls,
        store: Any,
        rank: int,
        world_size: int,
        group_id: int = 0,
        *,
        timeout: float | None = 1800.0,
    ) -> Self:
        """Meet the other ranks through Paddle's `TCPStore`, or any store that `tw.init` takes."""
        if type(store).__module__.startswith("paddle."):
            store = _PaddleStore(store)
        name = f"paddle-{operator.index(group_id)}"
        return cls(tw.init(rank, world_size, store, name=name, timeout=timeout))

    def rank(self) -> int:
        """This process's number in the group."""
        return self._comm.rank

    def size(self) -> int:
        """The number of ranks."""
        return self._comm.size

    def name(self) -> str:
        """The name of what it stands in for, since Paddle and its users branch on that."""
        return "GLOO"

    def close(self) -> None:
        """Close the connections now, rather than when the group is dropped."""
        self._comm.close()

    def send(self, tensor: Any, dst: int, sync_op: bool = True) -> Task:
        """Send `tensor` to rank `dst`."""
        if not sync_op:
            return Task(self, self._comm.isend(tensor, dst))
        self._comm.send(tensor, dst)
        return Task(self, None)

    def recv(self, tensor: Any, src: int, sync_op: bool = True) -> Task:
        """Fill `tensor` from rank `src`. A message that does not fit raises, and stays."""
        _check_filled(tensor)
        if not sync_op:
            return Task(self, self._comm.irecv_into(tensor, src))
        self._comm.recv_into(tensor, src)
        return Task(self, None)

    def barrier(self, device_id: int = -1) -> Task:
        """Wait until every rank has called it. `device_id` is ignored."""
        return self._launch(prepare.barrier(self._comm), True)

    def broadcast(self, tensor: Any, src: int, sync_op: bool = True) -> Task:
        """Fill `tensor` with that of rank `src`."""
        _check_filled(tensor)
        return self._launch(prepare.broadcast_into(self._comm, tensor, src), sync_op)

    def all_reduce(self, tensor: Any, op: Any = 0, sync_op: bool = True) -> Task:
        """Combine every rank's `tensor` in place. `op` is one of Paddle's `ReduceOp`."""
        _check_filled(tensor)
        return self._launch(prepare.all_reduce(self._comm, tensor, _op_name(op)), sync_op)

    allreduce = all_reduce
    """Paddle's older name for `all_reduce`."""

    def reduce(self, tensor: Any, dst: int, op: Any = 0, sync_op: bool = True) -> Task:
        """Combine every rank's `tensor` in that of rank `dst`."""
        return self._launch(prepare.reduce(self._comm, tensor, dst, _op_name(op)), sync_op)

    def all_gather(self, out_list: Any, tensor: Any, sync_op: bool | None = None) -> Task:
        """Put rank r's `tensor` in every rank's `out_list[r]`.

        Paddle's older form, `all_gather(tensor, out)` with one tensor as `out`, works too.
        """
        if sync_op is None and not isinstance(out_list, Sequence):
            out_list, tensor = tensor, out_list
        call = prepare.all_gather_into(self._comm, out_list, tensor)
        return self._launch(call, sync_op)

    def all_gather_into_tensor(self, out: Any, tensor: Any, sync_op: bool = True) -> Task:
        """Put rank r's `tensor` in the rth equal part of every rank's `out`."""
        return self.all_gather(out, tensor, bool(sync_op))

    def scatter(self, out: Any, in_list: Any, src: int, sync_op: bool | None = None) -> Task:
        """Put `in_list[r]` of rank `src` in rank r's `out`.

        Paddle's older form, `scatter(tensor, out, src)` with one tensor to cut, works too.
        """
        if sync_op is None and in_list is not None and not isinstance(in_list, Sequence):
            out, in_list = in_list, out
        return self._launch(prepare.scatter_into(self._comm, out, in_list, src), sync_op)

    def scatter_tensor(self, out: Any, tensor: Any, src: int, sync_op: bool = True) -> Task:
        """Put the rth equal part of the `tensor` of rank `src` in rank r's `out`."""
        return self.scatter(out, tensor, src, bool(sync_op))

    def gather(
        self,
        tensor: Any,
        out_list: Any,
        dst: int,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Put rank r's `tensor` in `out_list[r]` of rank `dst`. `use_calc_stream` is ignored."""
        return self._launch(prepare.gather_into(self._comm, out_list, tensor, dst), sync_op)

    def _start_coalescing(self) -> None:
        """`batch_isend_irecv` calls these two. Our sends and receives need no grouping."""

    def _end_coalescing(self, tasks: object = None) -> None:
        pass

    def _launch(self, call: prepare.Call[Any], sync_op: bool | None) -> Task:
        if sync_op is not None and not sync_op:
            return Task(self, lowlevel.start_collective(self._comm, call))
        lowlevel.run_collective(self._comm, call)
        return Task(self, None)


def _check_filled(tensor: Any) -> None:
    """A communicator returns what it cannot write in place, which a `Task` has no way to do."""
    if type(tensor).__name__ != "Tensor":
        for _, leaf in lowlevel.leaves(tensor):
            is_array = lowlevel.is_array(leaf) and not isinstance(leaf, np.generic)
            if not is_array and not isinstance(leaf, lowlevel.Take):
                raise TypeError(f"expected a tensor to fill, not {type(leaf).__name__}")


def _op_name(op: Any) -> Op:
    # Other libraries' enumerations give these numbers other meanings.
    if type(op) is not int and not type(op).__module__.startswith("paddle."):
        raise TypeError(f"op must be one of Paddle's ReduceOp, not {op!r}")
    if not 0 <= int(op) < len(_OPS):
        raise ValueError(f"{op!r} is not one of Paddle's ReduceOp")
    return _OPS[int(op)]


class _PaddleStore(stores.Store):
    """Paddle's `get` blocks its whole connection, so a counter says whether a key is there."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)
        self._store.add(f"{key}/writes", 1)

    def _get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.add(f"{key}/writes", 0) else None
