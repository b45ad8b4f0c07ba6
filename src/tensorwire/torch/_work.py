"""`dist.Work` on top of requests."""

import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.futures import Future

import tensorwire as tw
from tensorwire.lowlevel import TORCH_LENIENT, Deadline, wait_or_withdraw
from tensorwire.torch import _futures
from tensorwire.torch._arguments import seconds
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._profiling import profiled

_init_work = dist.Work.__init__


@opaque
class Transfer(dist.Work):
    """A send or a receive."""

    # Weak, since the collector cannot see a future's tensors, and one of them may hold this work.
    _future: "weakref.ref[Future[list[Tensor]]] | None" = None

    def __init__(self, request: tw.Request[Any], tensors: list[Tensor], timeout: float) -> None:
        _init_work(self)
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
        return True

    def _wait_in_full(self, timeout: float | None) -> None:
        with profiled("wait"):
            if timeout is None:
                wait_or_withdraw(self._request, self._timeout)
            else:
                self._request.wait(timeout)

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

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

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
        return _futures.after([self._request], self.result, self._tensors)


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
        self, requests: list[tw.Request[Any]], tensors: list[Tensor], timeout: float
    ) -> None:
        _init_work(self)
        self._requests, self._request = requests, requests[-1]
        self._tensors = tensors
        self._timeout = timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout)
        with profiled("wait"):
            deadline = Deadline(limit or self._timeout)
            left = deadline.seconds
            for request in self._requests:
                wait_or_withdraw(request, left) if limit is None else request.wait(left)
                left = deadline.left()
        return True

    def _is_done(self) -> bool:
        return all(request.done() for request in self._requests)

    def is_completed(self) -> bool:
        if not self._is_done():
            return False
        self.exception()  # a sparse sum is written to its tensor when it is first asked for
        return True

    def _new_future(self) -> Future[list[Tensor]]:
        return _futures.after_collective(
            self._requests, self.result, self._tensors, self._timeout, self._expire
        )

    def _expire(self) -> None:
        for request in self._requests:
            with suppress(tw.Error):
                if not request.done():
                    wait_or_withdraw(request, 0)


@opaque
class Finished(dist.Work):
    """A call that was over before it returned."""

    def __init__(self, tensors: list[Tensor]) -> None:
        _init_work(self)
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> Future[list[Tensor]]:
        return _futures.after([], self.result, self._tensors)
