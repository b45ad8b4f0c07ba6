"""One timeout for a call that waits several times."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import starmap
from typing import TypeAlias, TypeVar, cast

from tensorwire._base import errors, locks
from tensorwire._base.interrupts import begin_step
from tensorwire._base.sentinels import DEFAULT, Default
from tensorwire._comm.communicator import _checked_timeout

Timeout: TypeAlias = float | Default | None
Lock: TypeAlias = "locks.Lock | locks.RLock"
_Result = TypeVar("_Result")


class Deadline:
    __slots__ = ("_end", "seconds")

    def __init__(self, timeout: Timeout, default: float | None) -> None:
        self.seconds = default if timeout is DEFAULT else _checked_timeout(timeout)
        self._end = None if self.seconds is None else time.monotonic() + self.seconds

    def left(self, grace: float = 0.0) -> float | None:
        return None if self._end is None else max(self._end + grace - time.monotonic(), 0.0)

    def holding(self, lock: Lock, shared: object) -> AbstractContextManager[None]:
        """For a `with` statement. No interrupt leaves the lock held, but one may follow the block.

        Handing it on to `contextlib.ExitStack` or a `contextmanager` loses that guarantee.
        """
        return cast("AbstractContextManager[None]", _Holding(self, lock, shared))

    def call_holding(self, lock: Lock, shared: object, function: Callable[[], _Result]) -> _Result:
        """Like `holding`, but the function's last step goes on in the caller."""
        release = starmap(lock.release, ((),))
        self._acquire(lock, shared)
        try:
            return function()
        finally:
            [_] = release

    def _acquire(self, lock: Lock, shared: object) -> None:
        left = self.left()
        seconds = -1.0 if left is None else min(left, threading.TIMEOUT_MAX)
        if not begin_step(lock.acquire, True, seconds):
            raise errors.TimeoutError(
                f"timed out after {self.seconds:g} s, while another thread was using {shared}"
            )


NO_DEADLINE = Deadline(None, None)


class _Holding:
    # The lock's own `__exit__` is native, so no handler can run before it has released the lock.
    __slots__ = ("__exit__", "_deadline", "_lock", "_shared")

    def __init__(self, deadline: Deadline, lock: Lock, shared: object) -> None:
        self._deadline, self._lock, self._shared = deadline, lock, shared
        self.__exit__ = lock.__exit__

    def __enter__(self) -> None:
        self._deadline._acquire(self._lock, self._shared)
