"""Keeping out of the way of CUDA graph captures.

While any thread captures, CUDA by default forbids every thread to query an event, and spoils the
capture if one does. The switch for that is the driver's, so one call serves torch and CuPy alike.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from functools import cache

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NEVER_CAPTURED = (0, 1)  # The null stream, and cudaStreamLegacy.


class _Thread(threading.local):
    is_relaxed = False


_thread = _Thread()


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _exchange_mode(mode: int) -> int | None:
    """This thread's mode until now, or None if it cannot be changed."""
    driver, cell = _driver(), ctypes.c_int(mode)
    if driver is None or driver.cuThreadExchangeStreamCaptureMode(ctypes.pointer(cell)):
        return None
    return cell.value


def relax_for_good() -> bool:
    """Let a thread of our own query events during captures. False if that cannot be had."""
    if not _thread.is_relaxed:
        _thread.is_relaxed = _exchange_mode(_RELAXED) is not None
    return _thread.is_relaxed


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """The same for a while, on a thread of the user's."""
    before = _exchange_mode(_RELAXED)
    try:
        yield
    finally:
        if before is not None:
            _exchange_mode(before)


def is_capturing(handle: int) -> bool:
    """An event that is recorded on such a stream can never be queried, in any mode."""
    if handle in _NEVER_CAPTURED or (driver := _driver()) is None:
        return False
    status = ctypes.c_int()
    failed = driver.cuStreamIsCapturing(ctypes.c_void_p(handle), ctypes.pointer(status))
    return not failed and status.value != 0
