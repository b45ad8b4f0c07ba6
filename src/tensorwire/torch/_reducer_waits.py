"""The wait of DDP's reducer for its buckets, which no Python call surrounds.

The reducer waits in a callback that it queues for the end of the backward pass, once it has started
its last bucket. So a callback that we queue with an earlier bucket runs before that wait, and one
that it queues in turn runs after it. Ours only mark the time between. To block there instead would
also block at the end of a pass in which the reducer does not wait, as in reentrant checkpointing.
"""
# ruff: noqa: SLF001  # The private names here are all torch's.

import functools
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from tensorwire import lowlevel
from tensorwire.torch import _future_waits
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._future_waits import Flight

_native: Any = torch._C
_dist: Any = dist
_autograd: Any = torch.autograd
_queue_callback = _autograd.Variable._execution_engine.queue_callback
_run_backward = _autograd._engine_run_backward
_register_comm_hook = _dist._register_comm_hook
_run_comm_hook = _dist.Reducer._run_comm_hook
_run_allreduce_hook = _dist.Reducer._run_allreduce_hook
_delay_all_reduce = _dist.Reducer._delay_all_reduce


@opaque
class _Buckets:
    """Those in flight for the thread that called `backward()`."""

    def __init__(self, thread: int | None) -> None:
        self._thread = thread
        self._flights: list[Flight] = []
        self._queued_in = -1

    def add(self, flights: Sequence[Flight], graph_task: int) -> None:
        self._flights = [*filter(None, self._flights), *flights]
        if _native._current_autograd_node() is None:
            # The first pass of a static graph starts its buckets in the callback that waits.
            self._mark(flights)
        elif graph_task != self._queued_in:
            _queue_callback(self.mark_all)
            self._queued_in = graph_task

    def forget(self) -> None:
        """Nothing will wait for those of a pass that failed."""
        self._flights = []

    def mark_all(self) -> None:
        self._mark(self._flights)

    def _mark(self, flights: Sequence[Flight]) -> None:
        with suppress(MemoryError):  # The pass can go on unobserved.
            if requests := _future_waits.requests_of(flights):
                # If the reducer raises, this callback is dropped, which frees the mark as well.
                inside = _run_backward.__code__
                _queue_callback([lowlevel.Waiting(requests, inside, self._thread)].clear)


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.buckets = _Buckets(None)


_on_cpu = _OfThread()
# A GPU's hooks and callbacks run on torch's own thread, which cannot tell whom it works for.
_on_gpu = _Buckets(threading.main_thread().ident)


def _add(flights: Sequence[Flight], tensors: Sequence[torch.Tensor]) -> None:
    graph_task = _native._current_graph_task_id()
    if flights and graph_task != -1:
        (_on_gpu if any(x.is_cuda for x in tensors) else _on_cpu.buckets).add(flights, graph_task)


def note_if_bucket(flight: Flight, tensors: Sequence[torch.Tensor]) -> bool:
    """Without a hook in Python, the reducer asks for its futures straight from the engine."""
    if _native._current_graph_task_id() == -1:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") in (__package__, "torch._dynamo"):
        frame = frame.f_back
    if is_bucket := frame is None or frame.f_code is _run_backward.__code__:
        _add([flight], tensors)
    return is_bucket


@opaque
class _Hook:
    def __init__(self, hook: Callable[[Any, Any], Any]) -> None:
        self._hook = hook

    def __call__(self, state: Any, bucket: Any) -> Any:
        future = _future_waits.call_and_follow(self._hook, state, bucket)
        if flights := _future_waits.flights_of(future):
            _add(flights, [bucket.buffer()])
        return future


@opaque
class _Wrappers:
    def register_comm_hook(reducer: Any, state: Any, comm_hook: Any) -> None:
        _register_comm_hook(reducer, state, _Hook(comm_hook))

    # These two return a new handle on a future, which `join` and some hooks wait for.
    def run_comm_hook(self: Any, bucket: Any) -> Any:
        return _future_waits.call_and_follow(_run_comm_hook, self, bucket)

    def run_allreduce_hook(self: Any, bucket: Any) -> Any:
        return _future_waits.call_and_follow(_run_allreduce_hook, self, bucket)

    def delay_all_reduce(self: Any) -> None:
        try:
            _delay_all_reduce(self)
        except RuntimeError as error:
            _raise_any_interrupt(error)  # The engine would swallow it, as it words this error.
            raise

    @functools.wraps(_run_backward)
    def run_backward(*arguments: Any, **keywords: Any) -> Any:
        try:
            return _run_backward(*arguments, **keywords)
        except BaseException as error:
            _Wrappers.end_failed_pass(error)
            raise

    def end_failed_pass(error: Any) -> None:
        _on_cpu.buckets.forget()
        if threading.current_thread() is threading.main_thread():
            _on_gpu.forget()
        if isinstance(error, RuntimeError):
            _raise_any_interrupt(error)


def _raise_any_interrupt(error: RuntimeError) -> None:
    """The reducer fails after Ctrl-C, and the program must not see that failure in its place."""
    signal.pthread_sigmask(signal.SIG_BLOCK, ())  # It runs the handlers that are due.
    # The reducer runs Python to read a finished bucket, and keeps only the text of what it raises.
    if str(error).startswith("Cannot extract tensors from value: KeyboardInterrupt"):
        raise KeyboardInterrupt from None


def _hide_only_its_own_frame(function: Callable[..., Any]) -> None:
    """What a checkpoint computes again must be compiled as it was in the forward pass."""
    frames = _native._dynamo.eval_frame
    with suppress(AttributeError):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)


def apply() -> None:
    _hide_only_its_own_frame(_Wrappers.run_backward)
    _dist._register_comm_hook = _Wrappers.register_comm_hook
    _dist.Reducer._run_comm_hook = _Wrappers.run_comm_hook
    _dist.Reducer._run_allreduce_hook = _Wrappers.run_allreduce_hook
    _dist.Reducer._delay_all_reduce = _Wrappers.delay_all_reduce
    _autograd._engine_run_backward = _autograd.graph._engine_run_backward = _Wrappers.run_backward
