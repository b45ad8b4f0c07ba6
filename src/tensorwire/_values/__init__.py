"""The arrays that the native module does not handle by itself. It takes these as hooks."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from tensorwire import _core
from tensorwire._values import foreign, gpus, tensors
from tensorwire._values.dtypes import dtype_name, numpy_dtype
from tensorwire._values.library import Exported, Library
from tensorwire._values.tensors import torch_api

__all__ = ["build", "dtype_of", "empty", "empty_like", "export", "numpy_dtype", "torch_api"]

_MOST_DIMENSIONS = 64
_TORCH = Library.TORCH, Library.TORCH_CUDA


def export(value: object, for_writing: bool) -> Exported | None:
    """Expose an array's memory, or return None if `value` is no array."""
    if isinstance(value, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(value, masked.MaskedArray):
            raise TypeError("a masked array would lose its mask; send its data and mask separately")
        if for_writing and _skips_fields(value):
            raise ValueError(
                "the array is a view of some of the fields, and filling it would change the others"
            )
        return Exported(value, Library.NUMPY, dtype_name(value.dtype))
    if isinstance(value, np.generic):
        if for_writing:
            raise TypeError("a NumPy scalar is immutable; use a 0-d array")
        array = np.asarray(value)
        return Exported(array, Library.NUMPY_SCALAR, dtype_name(array.dtype))
    if tensors.is_tensor(value):
        value = tensors.checked(value, for_writing)
    if gpu := gpus.holding(value):
        return _mirror(gpu, value, for_writing)
    return tensors.export(value) if tensors.is_tensor(value) else foreign.export(value, for_writing)


def _mirror(gpu: gpus.Gpu, array: Any, for_writing: bool) -> Exported:
    """Host memory that stands in for an array on a GPU. `staging` copies between the two."""
    if for_writing and gpu.is_expanded(array):
        raise ValueError("the array is broadcast or expanded, so its elements overlap in memory")
    shape, itemsize, dtype = tuple(array.shape), array.dtype.itemsize, gpu.dtype_name(array)
    mirror = _core.recycled_array(math.prod(shape) * itemsize)
    carrier = np.ndarray(shape, f"V{itemsize}", mirror)
    if tensors.is_tensor(array):
        return Exported(carrier, Library.TORCH_CUDA, dtype, array, (gpu, array, mirror))
    return Exported(carrier, Library.CUPY, dtype, None, (gpu, array, mirror))


def _skips_fields(array: np.ndarray[Any, Any]) -> bool:
    """As `records[["x", "z"]]` does, whose padding is the field "y"."""
    if array.dtype.names is None or not isinstance(array.base, np.ndarray):
        return False
    used = sum(array.dtype[name].itemsize for name in array.dtype.names)
    whole = array.base.dtype
    return used < array.itemsize == whole.itemsize and {*array.dtype.names} < {*(whole.names or ())}


def build(raw: np.ndarray[Any, Any], library: int, dtype: str, shape: tuple[int, ...]) -> object:
    """Make an array of its own kind from its bytes, or a NumPy one if the library is missing."""
    if library in _TORCH and tensors.has_dtype(dtype):
        return tensors.build(raw, dtype, shape)
    element = numpy_dtype(dtype)
    if element.itemsize * math.prod(shape) != raw.nbytes:
        raise TypeError(f"dtype {dtype} has another size here than at the sender")
    array = np.ndarray(shape, element, raw)
    return array[()] if library == Library.NUMPY_SCALAR else foreign.adopt(array, library)


def dtype_of(library: int, dtype: str) -> object:
    """The dtype that such an array has when it is received."""
    if library in _TORCH and tensors.has_dtype(dtype):
        return tensors.torch_dtype(dtype)
    if library == Library.PADDLE and (own := foreign.paddle_dtype(dtype)) is not None:
        return own
    return numpy_dtype(dtype)


def empty_like(array: Any, shape: Sequence[int], stream: object = None) -> Any:
    """A new contiguous array of the same dtype: torch's or CuPy's if `array` is, else NumPy's."""
    if gpu := gpus.holding(array):
        return gpu.empty(tuple(shape), gpu.dtype_name(array), gpu.stream(stream))
    if tensors.is_tensor(array):
        return array.new_empty(tuple(shape), requires_grad=False)
    return np.empty(shape, numpy_dtype(_core.describe(array)[0]))


def empty(shape: SupportsIndex | Sequence[SupportsIndex], dtype: Any = float) -> Any:
    """Make an array in memory that other ranks on this host can map.

    A torch dtype gives a tensor, and any other a NumPy array. `send(x, dst, copy=False)` hands its
    pages over without copying them.
    """
    extents = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
    if min(extents, default=0) < 0:
        raise ValueError(f"shape {tuple(extents)} has a negative dimension")
    if tensors.is_dtype(dtype):
        library, name, itemsize = Library.TORCH, tensors.dtype_name(dtype), dtype.itemsize
        if tensors.is_quantized(name):
            raise TypeError(f"a tensor of the quantized dtype {dtype} cannot travel")
    else:
        if isinstance(dtype, str):
            dtype = numpy_dtype(dtype)  # NumPy alone does not know "bfloat16".
        element = np.empty(0, dtype)  # This turns a subarray dtype into dimensions.
        extents += element.shape[1:]
        library, name, itemsize = Library.NUMPY, dtype_name(element.dtype), element.itemsize
    if math.prod(n or 1 for n in extents) * itemsize >= 2**63 or len(extents) > _MOST_DIMENSIONS:
        raise ValueError(f"shape {tuple(extents)} is too large")
    nbytes = math.prod(extents) * itemsize
    try:
        return _core.shared_array(library, name, itemsize, extents, nbytes)
    except MemoryError:
        raise MemoryError(f"no memory for {nbytes} bytes of shape {tuple(extents)}") from None
