"""Our background threads, which a shortage of memory must neither end nor leave half started."""

import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tensorwire import _locks

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_START_SECONDS = 10.0
_SHORTAGE_PAUSE_SECONDS = 0.01


class Daemon(threading.Thread):
    """If `start` raises `MemoryError` or `RuntimeError`, the function is never called.

    Python's own waits for ever for a thread that got a stack and no memory for its first frame.
    """

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        _locks.allocating(super().__init__, name=name, daemon=True)
        self._started = _locks.allocating(_NeverAwaited)
        self._functions = [function]  # Whoever empties it decides whether the thread runs.
        self._begun = _locks.new_lock()
        self._begun.acquire()

    def start(self) -> None:
        super().start()
        if not self._begun.acquire(timeout=_START_SECONDS) and self._claim():
            raise MemoryError("there is no memory for a new thread")

    def run(self) -> None:
        if function := self._claim():
            self._begun.release()
            function()

    def _claim(self) -> Callable[[], object] | None:
        try:
            return self._functions.pop()
        except IndexError:
            return None


class _NeverAwaited(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set()


def despite_shortage(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call it until it finds memory, for work that nobody else would take up."""
    while True:
        try:
            return function(*args, **kwargs)
        except MemoryError:
            time.sleep(_SHORTAGE_PAUSE_SECONDS)
