"""One timeout for a call that waits several times."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import starmap
from typing import TypeAlias, TypeVar, cast

from tensorwire._base import errors, locks
from tensorwire._base.arguments import checked_timeout
from tensorwire._base.interrupts import begin_step
from tensorwire._base.sentinels import DEFAULT, Timeout

Lock: TypeAlias = "locks.Lock | locks.RLock"
_Result = TypeVar("_Result")


class Deadline:
    """One timeout for a call that waits several times: `timeout`, or if left out `default`."""

    __slots__ = ("_start", "end", "seconds")

    def __init__(self, timeout: Timeout, default: float | None = None) -> None:
        self.seconds = default if timeout is DEFAULT else checked_timeout(timeout)
        self._start = time.monotonic()
        self.end = math.inf if self.seconds is None else self._start + self.seconds
        """By `time.monotonic`."""

    def __lt__(self, other: "Deadline") -> bool:
        return self.end < other.end

    def left(self, grace: float = 0.0) -> float | None:
        """The `timeout` for the next wait."""
        return None if self.seconds is None else max(self.end + grace - time.monotonic(), 0.0)

    def has_passed(self) -> bool:
        """Whether no time is left."""
        return time.monotonic() >= self.end

    def pause(self, longest: float) -> None:
        """Sleep between two polls: briefly at first, and longer as the wait goes on."""
        time.sleep(min((time.monotonic() - self._start) / 8, longest))

    def holding(self, lock: Lock, shared: object) -> AbstractContextManager[None]:
        """Hold `lock` for a `with` block, or raise `tw.TimeoutError`, which names `shared`.

        No interrupt leaves the lock held, but one may follow the block. Handing it on to
        `contextlib.ExitStack` or a `contextmanager` loses that guarantee.
        """
        return cast("AbstractContextManager[None]", _Holding(self, lock, shared))

    def call_holding(self, lock: Lock, shared: object, function: Callable[[], _Result]) -> _Result:
        """Like `holding`, but the function's last step goes on in the caller."""
        release = starmap(lock.release, ((),))
        self.acquire(lock, shared)
        try:
            return function()
        finally:
            [_] = release

    def acquire(self, lock: Lock, shared: object) -> None:
        """Take `lock`, for the caller to release, or raise `tw.TimeoutError`, naming `shared`.

        As after `begin_step`, no signal's handler runs before the caller's next call.
        """
        left = self.left()
        seconds = -1.0 if left is None else min(left, threading.TIMEOUT_MAX)
        if not begin_step(lock.acquire, True, seconds):
            raise errors.TimeoutError(
                f"timed out after {self.seconds:g} s, while another thread was using {shared}"
            )


class _Holding:
    # The lock's own `__exit__` is native, so no handler can run before it has released the lock.
    __slots__ = ("__exit__", "_deadline", "_lock", "_shared")

    def __init__(self, deadline: Deadline, lock: Lock, shared: object) -> None:
        self._deadline, self._lock, self._shared = deadline, lock, shared
        self.__exit__ = lock.__exit__

    def __enter__(self) -> None:
        self._deadline.acquire(self._lock, self._shared)
