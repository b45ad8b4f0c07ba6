"""CuPy's arrays. Where there is no GPU they arrive as NumPy's."""

import contextlib
import importlib
import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensorwire._values import dtypes, streams
from tensorwire._values.gpus import Gpu, GpuLibrary, IsDone
from tensorwire._values.library import Array, Bytes, Exported, Picks, is_instance

_NOT_READY = 600  # cudaErrorNotReady


class CupyGpu(Gpu):
    def __init__(self, index: int) -> None:
        self.index = index
        self._cupy = sys.modules["cupy"]
        self._cuda = self._cupy.cuda

    def stream(self, given: Any) -> Any:
        if given is None:
            return self._cuda.get_current_stream(self.index)
        if streams.is_neutral(given):
            given = streams.as_cuda(given)
        if hasattr(given, "cuda_stream") and hasattr(given, "device"):
            streams.check_place(given.device.index, self.index)
        handle = streams.stream_handle(given)
        if hasattr(given, "ptr"):
            streams.check_place(given.device_id, self.index)
            return given
        if handle in streams.DEFAULT_STREAMS:
            return self._cuda.Stream.null
        if hasattr(self._cuda.Stream, "from_external"):  # CuPy 14, which deprecates the other.
            return self._cuda.Stream.from_external(_ForeignStream(handle))
        return self._cuda.ExternalStream(handle, self.index)

    @contextlib.contextmanager
    def _using(self, stream: Any) -> Iterator[None]:
        """Not `with stream`, whose end forgets a stream that the user chose with `use()`."""
        with self._cuda.Device(self.index):
            before = self._cuda.get_current_stream()
            stream.use()
            try:
                yield
            finally:
                before.use()

    def mark(self, stream: Any) -> IsDone:
        with self._cuda.Device(self.index):
            event = self._cuda.Event(disable_timing=True)
            event.record(stream)
        return partial(self._has_passed, event)

    def _has_passed(self, event: Any) -> bool:
        """Not `event.done`, which after a CUDA error stays false for ever."""
        status: int = self._cuda.runtime.eventQuery(event.ptr)
        if status not in (0, _NOT_READY):
            raise self._cuda.runtime.CUDARuntimeError(status)
        return status == 0

    def dtype_name(self, array: Any) -> str:
        return dtypes.dtype_name(array.dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def strides(self, array: Any) -> Sequence[int]:
        return tuple(array.strides)

    def alias(self, array: Any) -> Any:
        return array  # CuPy cannot point an array at other memory.

    def empty(self, shape: tuple[int, ...], dtype: str, stream: Any) -> Any:
        with self._using(stream):
            return self._cupy.empty(shape, dtypes.numpy_dtype(dtype))

    def dense(self, array: Any, stream: Any) -> Any:
        if array.flags.c_contiguous:
            return array
        with self._using(stream):
            return self._cupy.ascontiguousarray(array)

    def assign(self, array: Any, source: Any, stream: Any) -> None:
        with self._using(stream):
            self._cupy.copyto(array, source)

    def pin(self, nbytes: int) -> Bytes:
        with self._cuda.Device(self.index):
            return np.frombuffer(self._cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    @cached_property
    def _own_stream(self) -> Any:
        return self._cuda.Stream(non_blocking=True)

    def own_stream(self) -> Any:
        self._cuda.Device(self.index).use()
        streams.relax_capture_for_good()
        self._own_stream.use()
        return self._own_stream

    def gather(self, dense: Any, array: Any, axis: int, indices: Any) -> None:
        self._cupy.take(array, indices, axis, dense)

    def scatter(self, array: Any, axis: int, indices: Any, dense: Any) -> None:
        array[(slice(None),) * axis + (indices,)] = dense

    def download(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None:
        runtime, source = self._cuda.runtime, self.address(dense) + offset
        kind = runtime.memcpyDeviceToHost
        runtime.memcpyAsync(piece.ctypes.data, source, piece.size, kind, stream.ptr)

    def upload(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None:
        runtime, target = self._cuda.runtime, self.address(dense) + offset
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(target, piece.ctypes.data, piece.size, kind, stream.ptr)


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class Cupy(GpuLibrary):
    number, name, saved_as = 6, "cupy", "numpy"
    title, gpu_type = "CuPy", CupyGpu

    def owns(self, value: object) -> bool:
        return is_instance(value, "cupy", "ndarray")

    def export_slices(self, array: Any, picks: Picks, for_writing: bool) -> Exported:
        slices = picks.indices.size * math.prod(array.shape[picks.axis + 1 :])
        if max(slices, array.shape[picks.axis]) >= 2**31:
            raise ValueError(
                "CuPy's indexing counts in 32 bits, so the axis of a tw.take, and its elements "
                "from that axis on, must number less than 2**31: take fewer slices at a time"
            )
        return super().export_slices(array, picks, for_writing)

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.get())

    def gpu_of(self, array: Any) -> Gpu:
        return self.gpu(array.device.id)

    def current_gpu(self) -> Gpu:
        return self.gpu(sys.modules["cupy"].cuda.runtime.getDevice())

    def device_name(self, device: Any) -> str | None:
        return f"cuda:{device.id}" if is_instance(device, "cupy.cuda", "Device") else None

    def _count_gpus(self) -> int:
        return int(importlib.import_module("cupy.cuda").runtime.getDeviceCount())
