"""`dist.Work` on top of requests."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import OpType, WorkResult, _register_work  # type: ignore[attr-defined]
from torch.autograd import profiler
from torch.futures import Future

import tensorwire as tw
from tensorwire.lowlevel import TORCH_LENIENT, Deadline, wait_or_withdraw
from tensorwire.torch import _futures
from tensorwire.torch._arguments import seconds
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._errors import timed_out
from tensorwire.torch._profiling import profiled

_init_work = dist.Work.__init__


class _Courier(dist.ProcessGroup):
    """C++ keeps a Python `Work` alive only if it has got it from a method of a Python group."""

    def barrier(self, *_: Any, **__: Any) -> Any:
        return _thread.work


_thread = threading.local()
_courier = _Courier(0, 1)  # type: ignore[call-arg]


class Kind(NamedTuple):
    name: str
    """For the profiler, and for errors."""
    op_type: str
    bumps_versions: bool = False
    value: Callable[[list[Tensor], int], list[Any]] = lambda results, _: results
    """What gloo's future holds, given the tensors that are written and the group's size."""


@opaque
class _Work(dist.Work):
    _kind: Kind
    _tensors: list[Tensor]
    _timeout: float
    _size = _number = 0

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self._timeout)

    def _get_sequence_number(self) -> int:
        return self._number

    def get_future_result(self) -> Future[int]:
        def code(_: object) -> int:
            error = self.exception()
            name = "TIMEOUT" if isinstance(error, tw.TimeoutError) else "COMM_ERROR"
            return int(WorkResult.__members__[name if error else "SUCCESS"].value)

        return self.get_future().then(code)

    def _get_op_type(self) -> int:
        return int(OpType.__members__[self._kind.op_type].value)

    def boxed(self) -> Any:
        try:
            _thread.work = self
            return dist.ProcessGroup.barrier(_courier).boxed()
        finally:
            _thread.work = None

    def bump_versions(self) -> None:
        if self._kind.bumps_versions:
            torch.autograd.graph.increment_version(self._tensors)

    def _value(self) -> list[Any]:
        self.wait()
        return self._kind.value([*self._tensors], self._size) if self._tensors else []

    def result(self) -> list[Tensor]:
        value = self._value()
        return [*self._tensors] if value and isinstance(value[0], list) else value


@opaque
class Transfer(_Work):
    """A send or a receive."""

    # Weak, since the collector cannot see a future's tensors, and one of them may hold this work.
    _future: "weakref.ref[Future[list[Tensor]]] | None" = None
    _is_registered = False

    def __init__(
        self,
        kind: Kind,
        request: tw.Request[Any],
        tensors: list[Tensor],
        timeout: float,
        comm: tw.Communicator,
    ) -> None:
        _init_work(self)
        self._kind = kind
        self._comm = comm
        self._request = request
        self._tensors = tensors
        self._timeout = timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        """`dist.recv` is `irecv` and then `wait()`, so that form acts as a blocking call does.

        It withdraws the operation on Ctrl-C or the group's timeout. With a timeout of its own it
        only stops waiting.
        """
        try:
            if timeout is None and not profiler._is_profiler_enabled:
                wait_or_withdraw(self._request, self._timeout)
            else:
                self._wait_in_full(seconds(timeout))
        except tw.MismatchError as error:
            raise _with_advice(error) from None
        except tw.TimeoutError as error:
            raise timed_out(error, seconds(timeout) or self._timeout) from None
        if self._is_registered:
            self._unregister()
        return True

    def _wait_in_full(self, timeout: float | None) -> None:
        with profiled("wait"):
            if timeout is None:
                wait_or_withdraw(self._request, self._timeout)
            else:
                self._request.wait(timeout)

    def register(self) -> None:
        """So that a compiled graph which takes one of its tensors waits for it."""
        for tensor in self._tensors:
            _register_work(tensor, self)
        self._is_registered = True

    def _unregister(self) -> None:
        self._is_registered = False
        for tensor in self._tensors:
            torch.ops._c10d_functional.wait_tensor(tensor)

    def is_completed(self) -> bool:
        return self._request.done()

    _is_done = is_completed

    def exception(self) -> Exception | None:
        try:
            if self._is_done():
                self.wait()
        except tw.Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def _source_rank(self) -> int:
        self.wait()
        status = self._request.status
        if status is None:
            raise RuntimeError("a collective has no source rank")
        return status.source

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        future = self._future() if self._future else None
        if future is None:
            future = self._new_future()
            self._future = weakref.ref(future)
        return future

    def _new_future(self) -> Future[list[Tensor]]:
        return _futures.after([self._request], self._value, self._tensors, self._comm)


def _with_advice(error: tw.MismatchError) -> tw.MismatchError:
    if TORCH_LENIENT.read():
        return error
    return tw.MismatchError(
        f"{error} To accept a shorter or retyped message as gloo does, "
        f"set {TORCH_LENIENT.variable}=1.",
        error.status,
        error.path,
        error.sent,
        error.expected,
    )


@opaque
class Collective(Transfer):
    """The collectives of one call. They run in order, but staged ones may finish later."""

    def __init__(
        self,
        kind: Kind,
        requests: list[tw.Request[Any]],
        tensors: list[Tensor],
        timeout: float,
        comm: tw.Communicator,
    ) -> None:
        _init_work(self)
        self._kind, self._comm, self._size = kind, comm, comm.size
        self._requests, self._request = requests, requests[-1]
        self._tensors = tensors
        self._timeout = timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout)
        with profiled("wait"):
            deadline = Deadline(limit or self._timeout)
            left = deadline.seconds
            try:
                for request in self._requests:
                    wait_or_withdraw(request, left) if limit is None else request.wait(left)
                    left = deadline.left()
            except tw.TimeoutError as error:
                if deadline.has_passed():  # Or else it was another rank's time that ran out.
                    raise timed_out(error, limit or self._timeout) from None
                raise
        if self._is_registered:
            self._unregister()
        return True

    def _is_done(self) -> bool:
        return all(request.done() for request in self._requests)

    def is_completed(self) -> bool:
        if not self._is_done():
            return False
        self.exception()  # What goes through a copy is written when it is first asked for.
        return True

    def _new_future(self) -> Future[list[Tensor]]:
        return _futures.after_collective(
            self._requests, self._value, self._tensors, self._comm, self._timeout, self._expire
        )

    def _expire(self) -> None:
        for request in self._requests:
            with suppress(tw.Error):
                if not request.done():
                    wait_or_withdraw(request, 0)


@opaque
class Finished(_Work):
    """A call that was over before it returned."""

    def __init__(self, kind: Kind, tensors: list[Tensor], timeout: float, size: int) -> None:
        _init_work(self)
        self._kind, self._tensors, self._timeout, self._size = kind, tensors, timeout, size

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[list[Tensor]]:
        return _futures.after([], self._value, self._tensors)
