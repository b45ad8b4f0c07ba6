"""CUDA streams, whichever library made them, and keeping out of the way of their graph captures.

While any thread captures, CUDA by default forbids every thread to query an event, and spoils the
capture if one does. The switch for that is the driver's, so one call serves torch and CuPy alike.
"""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from tensorwire._values.library import is_instance

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
DEFAULT_STREAMS = (0, 1)  # The null stream and cudaStreamLegacy, which are never captured.


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a torch stream, a CuPy stream, or an integer."""
    if is_neutral(stream):
        return 0 if stream.device.type == "cpu" else int(as_cuda(stream).cuda_stream)
    handle = stream.ptr if hasattr(stream, "ptr") else getattr(stream, "cuda_stream", stream)
    if isinstance(handle, bool) or not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a torch or CuPy stream, or its handle, not {stream!r}")
    return handle


def is_neutral(stream: object) -> bool:
    """Whether it is a plain `torch.Stream`, which serves every kind of device."""
    return is_instance(stream, "torch", "Stream") and not hasattr(stream, "cuda_stream")


def as_cuda(stream: Any) -> Any:
    if stream.device.type != "cuda":
        raise ValueError(f"the stream is on the device {stream.device}, not on a CUDA GPU")
    return sys.modules["torch"].cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def check_place(stream_index: int, index: int) -> None:
    if stream_index not in (index, -1):
        raise ValueError(f"the stream is on GPU {stream_index}, but the array is on GPU {index}")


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


def relax_capture_for_good() -> bool:
    """Let this thread query events during captures, from now on. False if that cannot be had."""
    if not _thread.is_relaxed:
        _thread.is_relaxed = _exchange_mode(_RELAXED) is not None
    return _thread.is_relaxed


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread query events during captures, within a `with` block."""
    before = _exchange_mode(_RELAXED)
    try:
        yield
    finally:
        if before is not None:
            _exchange_mode(before)


def is_capturing(handle: int) -> bool:
    """Whether the stream with this handle is capturing a CUDA graph.

    An event that is recorded on such a stream can never be queried, in any mode.
    """
    if handle in DEFAULT_STREAMS or (driver := _driver()) is None:
        return False
    status = ctypes.c_int()
    failed = driver.cuStreamIsCapturing(ctypes.c_void_p(handle), ctypes.pointer(status))
    return not failed and status.value != 0
