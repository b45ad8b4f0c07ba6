"""One timeout for a call that waits several times."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TypeAlias

from tensorwire import _errors
from tensorwire._communicator import _checked_timeout
from tensorwire._sentinels import DEFAULT, Default

Timeout: TypeAlias = float | Default | None


class Deadline:
    __slots__ = ("_end", "seconds")

    def __init__(self, timeout: Timeout, default: float | None) -> None:
        self.seconds = default if timeout is DEFAULT else _checked_timeout(timeout)
        self._end = None if self.seconds is None else time.monotonic() + self.seconds

    def left(self, grace: float = 0.0) -> float | None:
        return None if self._end is None else max(self._end + grace - time.monotonic(), 0.0)

    @contextlib.contextmanager
    def holding(self, lock: threading.Lock, shared: object) -> Iterator[None]:
        left = self.left()
        if not lock.acquire(timeout=-1 if left is None else min(left, threading.TIMEOUT_MAX)):
            raise _errors.TimeoutError(
                f"timed out after {self.seconds:g} s, while another thread was using {shared}"
            )
        try:
            yield
        finally:
            lock.release()
