"""Torch futures for requests, which is how DDP and its hooks wait."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from torch import Tensor
from torch.futures import Future

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import Bell, Daemon, Deadline, despite_shortage
from tensorwire.torch import _future_waits, _reducer_waits
from tensorwire.torch._future_waits import Completing

T = TypeVar("T")
_EXIT_SECONDS = 10

_exiting = threading.Event()


def after(
    requests: Sequence[tw.Request[Any]],
    outcome: Callable[[], T],
    tensors: Sequence[Tensor],
    group: object = None,
) -> Future[T]:
    """A future for what `outcome` returns or raises, once all of `requests` are done.

    A group's futures complete in order, on a thread of their own. Hooks such as PowerSGD make and
    wait for a future inside another's callback, so those have a further one.
    """
    # Torch orders the streams of its callbacks and waiters only on the GPUs that it is told of.
    held: list[Future[Any]] = [Future(devices=[*{x.device for x in tensors if x.is_cuda}])]
    pending = [request for request in requests if not request.done()]
    if not pending or _exiting.is_set():
        future = _finished(held[0], outcome)
        _future_waits.follow(future, ())
        return future
    # `set_exception` stores the error as a value, which DDP reads as tensors and crashes on.
    future = held[0].then(lambda _: outcome())
    held.append(future)  # Its work refers to it weakly, and must find it while it is pending.
    flight = pending.copy()
    outer = _future_waits.completing.get(threading.get_ident())
    _pull_after(pending, held, Completing(flight, outer.depth + 1 if outer else 0), id(group))
    _future_waits.note_flight(flight)
    if not _reducer_waits.note_if_bucket(flight, tensors):  # Else Python never sees the future.
        _future_waits.follow(future, [flight])
    return future


def _finished(future: Future[Any], outcome: Callable[[], T]) -> Future[T]:
    """Not in a callback, where torch would take a Ctrl-C for the future's failure."""
    try:
        value = outcome()
    except Exception as error:
        future.set_result(None)
        _future_waits.follow(future, ())
        return future.then(functools.partial(_raise, error))
    future.set_result(value)
    return future


def _raise(error: Exception, _: object) -> NoReturn:
    raise error


def _pull_after(
    pending: list[tw.Request[Any]], held: list[Future[Any]], what: Completing, group: int
) -> None:
    """It watches the last first, since the others are nearly always done by then."""

    def go_on() -> None:
        rest = [request for request in pending[:-1] if not request.done()]
        _pull_after(rest, held, what, group) if rest else _pull(held, what)

    lowlevel.call_when_done(pending[-1], lambda: despite_shortage(go_on), (group, what.depth))


def _pull(held: list[Future[Any]], what: Completing) -> None:
    """Completes the first future, and empties the lists so that all are freed before an exit."""
    thread = threading.get_ident()
    _future_waits.completing[thread] = what
    try:
        if not _exiting.is_set():
            held[0].set_result(None)
            held.clear()
            what.flight.clear()
    finally:
        del _future_waits.completing[thread]


@lowlevel.after_closing_at_exit
def _stop_completing() -> None:
    """A daemon thread that is inside torch's C++ when Python ends aborts the process."""
    _exiting.set()
    deadline = Deadline(_EXIT_SECONDS)
    while _future_waits.completing and not deadline.has_passed():
        time.sleep(0.001)


def after_collective(
    requests: Sequence[tw.Request[Any]],
    outcome: Callable[[], T],
    tensors: Sequence[Tensor],
    group: object,
    timeout: float,
    expire: Callable[[], None],
) -> Future[T]:
    """The same, but `expire` is called if any is still running after `timeout` seconds."""
    future = after(requests, outcome, tensors, group)
    if not future.done():
        _watchdog.watch(expire, timeout)
        future.add_done_callback(_watchdog.forgetting(expire))
    return future


class _Watchdog:
    """Nothing can time out a wait for a future, so its request must be stopped."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = lowlevel.new_rlock()
        self._bell = Bell()
        self._deadlines: dict[Callable[[], None], Deadline] = {}
        self._next_look = Deadline(None)
        self._started = False

    def watch(self, expire: Callable[[], None], timeout: float) -> None:
        deadline = Deadline(timeout)
        with self._lock:
            if not self._started:
                Daemon("tensorwire-timeouts", self._run).start()
                self._started = True
            if deadline < self._next_look:
                self._bell.ring()
                self._next_look = deadline
            self._deadlines[expire] = deadline

    def forgetting(self, expire: Callable[[], None]) -> Callable[[Any], Any]:
        """Native, since a finished future runs it at once, and would swallow a Ctrl-C in it."""
        return functools.partial(self._deadlines.pop, expire)

    def _run(self) -> None:
        while True:
            despite_shortage(self._look)

    def _look(self) -> None:
        if expire := self._overdue():
            expire()
            self._deadlines.pop(expire, None)
        else:
            self._bell.wait(self._next_look.left())

    def _overdue(self) -> Callable[[], None] | None:
        """Apart from the wait, during which its copy would keep finished works' tensors alive."""
        with self._lock:
            deadlines = self._deadlines.copy()
            self._next_look = min([*deadlines.values(), Deadline(3600)])
        first = min(deadlines, key=deadlines.__getitem__, default=None)
        return first if first and deadlines[first].has_passed() else None


_watchdog = _Watchdog()
os.register_at_fork(after_in_child=_future_waits.completing.clear)
_future_waits.apply()
_reducer_waits.apply()
