"""Our background threads, which a shortage of memory must neither end nor leave half started."""

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from tensorwire._base import locks

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_START_SECONDS = 10.0
_START_WAITS = 100  # A stop of the process, or a long hold on the GIL, uses up only one.
_SHORTAGE_PAUSE_SECONDS = 0.01


class Bell:
    """Wakes one waiter, or the next, and needs no memory to wait or ring.

    An event needs memory to wait. Before Python 3.13, a `SimpleQueue` that is woken after its
    timeout, as by a signal, then waits for ever.
    """

    def __init__(self) -> None:
        self._silent = locks.new_lock()
        self._silent.acquire()

    def ring(self) -> None:
        """Wake one `wait`, or the next. Only one thread may ring at a time."""
        if self._silent.locked():
            self._silent.release()

    def wait(self, seconds: float | None) -> bool:
        """Return whether it rang within `seconds`. `None` means no limit."""
        return self._silent.acquire(timeout=-1 if seconds is None else max(seconds, 0))


class Daemon(threading.Thread):
    """A daemon thread that calls `function`."""

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        locks.allocating(super().__init__, name=name, daemon=True)
        self._started = locks.allocating(_NeverAwaited)
        self._functions = [function]  # Whoever empties it decides whether the thread runs.
        self._withdrawn = False
        self._begun = Bell()

    def start(self) -> None:
        """Start it, or raise `MemoryError` for a thread that got a stack and no first frame.

        Python's own `start` waits for that for ever.
        """
        _start(self)
        for _ in range(_START_WAITS):
            if self._begun.wait(_START_SECONDS / _START_WAITS):
                return
        if self.withdraw():
            raise MemoryError("there is no memory for a new thread")

    def withdraw(self) -> bool:
        """True if the function is never called. A signal's handler can raise from any `start`."""
        self._withdrawn = self._withdrawn or self._claim() is not None
        return self._withdrawn

    def run(self) -> None:
        if function := self._claim():
            self._begun.ring()
            # On free-threaded Python a thread inherits its starter's context.
            contextvars.Context().run(function)

    def _claim(self) -> Callable[[], object] | None:
        try:
            return self._functions.pop()
        except IndexError:
            return None


def _start(thread: threading.Thread) -> None:
    if sys.version_info[:2] != (3, 14):
        return threading.Thread.start(thread)
    # Ctrl-C can leave this lock held (see locks.py), and then no thread would ever begin again.
    registry = vars(threading)["_active_limbo_lock"]
    depth = registry._recursion_count()
    try:
        threading.Thread.start(thread)
    except BaseException:
        if registry._recursion_count() > depth:
            registry.release()
        raise


class _NeverAwaited(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set()


class OnePerProcess(Generic[_Result]):
    """What `start` returns, at first use. A forked child lacks its thread, so it starts its own."""

    started: _Result | None

    def __init__(self, start: Callable[[], _Result]) -> None:
        self._start = start
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def get(self) -> _Result:
        with self._lock:
            if self.started is None:
                self.started = self._start()
            return self.started

    def _forget(self) -> None:
        self._lock = locks.new_lock()
        self.started = None


def despite_shortage(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call it until it finds memory, for work that nobody else would take up."""
    while True:
        try:
            return function(*args, **kwargs)
        except MemoryError:
            time.sleep(_SHORTAGE_PAUSE_SECONDS)
