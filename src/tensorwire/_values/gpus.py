"""All that touches CUDA, but for NCCL: one interface, for torch's tensors and CuPy's arrays.

Nothing here waits for the GPU. Work is put on a stream, and `mark` tells when it is over.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorwire._values import dtypes, graphs, tensors
from tensorwire._values.extents import Extent
from tensorwire._values.library import Library

Bytes = NDArray[np.uint8]
IsDone = Callable[[], bool]

_DEFAULT_STREAMS = (0, 1)  # The null stream, and cudaStreamLegacy.
_NOT_READY = 600  # cudaErrorNotReady


class Gpu(Protocol):
    """One GPU as one library sees it. Its arrays and streams are that library's."""

    index: int

    def stream(self, given: object) -> Any:
        """The stream that the user means. `None` is this thread's current one."""

    def mark(self, stream: Any) -> IsDone:
        """Tells whether the work that is on `stream` now has finished."""

    def dtype_name(self, array: Any) -> str: ...
    def is_expanded(self, array: Any) -> bool: ...
    def address(self, array: Any) -> int: ...
    def extent(self, array: Any) -> Extent: ...
    def alias(self, array: Any) -> Any:
        """The same elements, whatever `array` is rebound to later. It keeps their memory."""

    def empty(self, shape: tuple[int, ...], dtype: str, stream: Any) -> Any: ...
    def dense(self, array: Any, stream: Any) -> Any:
        """`array` itself if its bytes are its elements in C order; else such a copy."""

    def assign(self, array: Any, source: Any, stream: Any) -> None: ...
    def pin(self, nbytes: int) -> Bytes: ...

    # Only the staging thread calls the rest, which changes its current device and stream.

    def own_stream(self) -> Any:
        """Make current a stream that waits for no other, and return it."""

    def download(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None: ...
    def upload(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None: ...


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a torch stream, a CuPy stream, or an integer."""
    if _is_neutral(stream):
        return 0 if stream.device.type == "cpu" else int(_as_cuda(stream).cuda_stream)
    handle = stream.ptr if hasattr(stream, "ptr") else getattr(stream, "cuda_stream", stream)
    if isinstance(handle, bool) or not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a torch or CuPy stream, or its handle, not {stream!r}")
    return handle


def _is_neutral(stream: object) -> bool:
    """Whether it is a plain `torch.Stream`, which serves every kind of device."""
    kind = getattr(sys.modules.get("torch"), "Stream", ())
    return isinstance(stream, kind) and not hasattr(stream, "cuda_stream")


def _as_cuda(stream: Any) -> Any:
    if stream.device.type != "cuda":
        raise ValueError(f"the stream is on the device {stream.device}, not on a CUDA GPU")
    return sys.modules["torch"].cuda.Stream(
        stream_id=stream.stream_id,
        device_index=stream.device_index,
        device_type=stream.device_type,
    )


def _check_place(stream_index: int, index: int) -> None:
    if stream_index not in (index, -1):
        raise ValueError(f"the stream is on GPU {stream_index}, but the array is on GPU {index}")


class TorchGpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._torch = sys.modules["torch"]

    def stream(self, given: object) -> Any:
        cuda = self._torch.cuda
        if given is None:
            return cuda.current_stream(self.index)
        if _is_neutral(given):
            given = _as_cuda(given)
        if isinstance(given, cuda.Stream):
            _check_place(given.device.index, self.index)
            return given
        handle = stream_handle(given)
        if handle in _DEFAULT_STREAMS:
            return cuda.default_stream(self.index)
        return cuda.ExternalStream(handle, device=self.index)

    def mark(self, stream: Any) -> IsDone:
        query: IsDone = stream.record_event().query
        return query

    def dtype_name(self, array: Any) -> str:
        return tensors.dtype_name(array.dtype)

    def is_expanded(self, array: Any) -> bool:
        return _repeats(array.shape, array.stride())

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def extent(self, array: Any) -> Extent:
        return Extent.of_tensor(array)

    def alias(self, array: Any) -> Any:
        return array.detach()

    def empty(self, shape: tuple[int, ...], dtype: str, stream: Any) -> Any:
        with self._torch.cuda.stream(stream):
            kind = tensors.torch_dtype(dtype)
            return self._torch.empty(shape, dtype=kind, device=f"cuda:{self.index}")

    def dense(self, array: Any, stream: Any) -> Any:
        if array.is_contiguous() and not array.is_conj() and not array.is_neg():
            return array
        copy = self.empty(tuple(array.shape), self.dtype_name(array), stream)
        self.assign(copy, array, stream)
        return copy

    def assign(self, array: Any, source: Any, stream: Any) -> None:
        # Only inference mode may write to every kind of tensor, and it records no gradient.
        with self._torch.cuda.stream(stream), self._torch.inference_mode():
            array.copy_(source, non_blocking=True)

    def pin(self, nbytes: int) -> Bytes:
        with self._torch.cuda.device(self.index):
            pinned = self._torch.empty(
                nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True
            )
        memory: Bytes = pinned.numpy()
        return memory

    @cached_property
    def _own_stream(self) -> Any:
        # Torch deals its streams from a pool for each priority. Few programs use this one.
        return self._torch.cuda.Stream(device=self.index, priority=-1)

    def own_stream(self) -> Any:
        # Going back to the thread's first device afterwards would put a context on GPU 0.
        self._torch.cuda.set_device(self.index)
        graphs.relax_for_good()
        self._torch.cuda.set_stream(self._own_stream)
        return self._own_stream

    def download(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None:
        part = self._bytes(dense, offset, piece.size)
        self._torch.from_numpy(piece).copy_(part, non_blocking=True)

    def upload(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None:
        with self._torch.inference_mode():
            part = self._bytes(dense, offset, piece.size)
            part.copy_(self._torch.from_numpy(piece), non_blocking=True)

    def _bytes(self, dense: Any, offset: int, nbytes: int) -> Any:
        # `view(-1)` may keep the stride of a single element, which a view as bytes refuses.
        flat = dense.detach().as_strided((dense.numel(),), (1,))
        return flat.view(self._torch.uint8)[offset : offset + nbytes]


class CupyGpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._cupy = sys.modules["cupy"]
        self._cuda = self._cupy.cuda

    def stream(self, given: Any) -> Any:
        if given is None:
            return self._cuda.get_current_stream(self.index)
        if _is_neutral(given):
            given = _as_cuda(given)
        if hasattr(given, "cuda_stream") and hasattr(given, "device"):
            _check_place(given.device.index, self.index)
        handle = stream_handle(given)
        if hasattr(given, "ptr"):
            _check_place(given.device_id, self.index)
            return given
        if handle in _DEFAULT_STREAMS:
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

    def is_expanded(self, array: Any) -> bool:
        return _repeats(array.shape, array.strides)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def extent(self, array: Any) -> Extent:
        return Extent.of(self.address(array), array.shape, array.strides, array.dtype.itemsize)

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
        graphs.relax_for_good()
        self._own_stream.use()
        return self._own_stream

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


def _repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


@cache
def gpu(library: Library, index: int) -> Gpu:
    return TorchGpu(index) if library == Library.TORCH_CUDA else CupyGpu(index)


def holding(array: Any) -> Gpu | None:
    """The GPU that an array is on, if it is a CUDA tensor or CuPy's."""
    if tensors.is_tensor(array):
        return gpu(Library.TORCH_CUDA, array.device.index) if array.is_cuda else None
    is_cupys = isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return gpu(Library.CUPY, array.device.id) if is_cupys else None


@cache
def count(library: Library) -> int:
    """How many GPUs this library can use: none if it is missing. It is imported if need be."""
    try:
        if library == Library.TORCH_CUDA:
            cuda = importlib.import_module("torch.cuda")
            return int(cuda.device_count()) if cuda.is_available() else 0
        return int(importlib.import_module("cupy.cuda").runtime.getDeviceCount())
    except (ImportError, RuntimeError):  # CuPy raises the second where there is no driver.
        return 0


def current(library: Library) -> Gpu:
    if library == Library.TORCH_CUDA:
        return gpu(library, sys.modules["torch"].cuda.current_device())
    return gpu(library, sys.modules["cupy"].cuda.runtime.getDevice())
