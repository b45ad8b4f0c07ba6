"""What staging and NCCL ask of a library whose arrays are on a GPU.

Nothing here waits for the GPU. Work is put on a stream, and `mark` tells when it is over.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from tensorwire import _core
from tensorwire._values.extents import Extent
from tensorwire._values.library import Bytes, Exported, Library, Picks

IsDone = Callable[[], bool]


class Gpu(Protocol):
    """One GPU as one library sees it. Its arrays and streams are that library's."""

    index: int

    def __init__(self, index: int) -> None: ...

    def stream(self, given: object) -> Any:
        """The stream that the user means. `None` is this thread's current one."""

    def mark(self, stream: Any) -> IsDone:
        """A function that tells whether the work that is on `stream` now has finished."""

    def dtype_name(self, array: Any) -> str: ...
    def address(self, array: Any) -> int: ...
    def strides(self, array: Any) -> Sequence[int]:
        """In bytes."""

    def extent(self, array: Any) -> Extent:
        address, itemsize = self.address(array), array.dtype.itemsize
        return Extent.of(address, array.shape, self.strides(array), itemsize)

    def is_expanded(self, array: Any) -> bool:
        axes = zip(array.shape, self.strides(array), strict=True)
        return 0 not in array.shape and any(n > 1 and not step for n, step in axes)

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

    def gather(self, dense: Any, array: Any, axis: int, indices: Any) -> None:
        """Copy slices of `array` to `dense`, on that stream. The indices are on this GPU."""

    def scatter(self, array: Any, axis: int, indices: Any, dense: Any) -> None:
        """The other way. No index is repeated."""

    def download(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None: ...
    def upload(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None: ...


class Mirror(NamedTuple):
    """Host memory that stands in for an array on a GPU. `staging` copies between the two."""

    gpu: Gpu
    array: Any
    memory: Bytes
    picks: Picks | None = None  # If it stands in for only these slices.


class GpuLibrary(Library):
    """A `Library` whose arrays are on GPUs."""

    title: ClassVar[str]  # For errors.
    gpu_type: ClassVar[type[Gpu]]
    host_number: ClassVar[int | None] = None  # Arrays of that library may be received as these.

    def gpu_of(self, array: Any) -> Gpu:
        """The GPU that holds this array."""
        raise NotImplementedError

    def current_gpu(self) -> Gpu:
        raise NotImplementedError

    def device_name(self, device: object) -> str | None:
        """Such as "cuda:1", if it is a device object of this library."""
        raise NotImplementedError

    def _count_gpus(self) -> int:
        raise NotImplementedError

    @cache  # noqa: B019 (a library lives for ever)
    def gpu_count(self) -> int:
        """How many GPUs this library can use: none if it is missing. It is imported if need be."""
        try:
            return self._count_gpus()
        except (ImportError, RuntimeError):  # CuPy raises the second where there is no driver.
            return 0

    @cache  # noqa: B019
    def gpu(self, index: int) -> Gpu:
        return self.gpu_type(index)

    def can_hold(self, dtype: str) -> bool:
        return True

    def export(self, array: Any, for_writing: bool) -> Exported:
        return self._mirrored(array, None, for_writing)

    def export_slices(self, array: Any, picks: Picks, for_writing: bool) -> Exported:
        return self._mirrored(array, picks, for_writing)

    def _mirrored(self, array: Any, picks: Picks | None, for_writing: bool) -> Exported:
        gpu = self.gpu_of(array)
        if for_writing and gpu.is_expanded(array):
            raise ValueError(
                "the array is broadcast or expanded, so its elements overlap in memory"
            )
        shape = tuple(array.shape if picks is None else picks.shape.tolist())
        itemsize, dtype = array.dtype.itemsize, gpu.dtype_name(array)
        memory = _core.recycled_array(math.prod(shape) * itemsize)
        carrier = np.ndarray(shape, f"V{itemsize}", memory)
        return Exported(carrier, self.number, dtype, None, Mirror(gpu, array, memory, picks))

    def empty_like(self, array: Any, shape: tuple[int, ...], stream: object) -> Any:
        gpu = self.gpu_of(array)
        return gpu.empty(shape, gpu.dtype_name(array), gpu.stream(stream))
