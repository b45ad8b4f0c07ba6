"""`tw.empty`."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorwire import _core
from tensorwire._values.dtypes import dtype_name, numpy_dtype
from tensorwire._values.library import Library

if TYPE_CHECKING:
    import torch

_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
_Scalar = TypeVar("_Scalar", bound=np.generic)
_MOST_KNOWN = 256
# By the identity of a dtype argument, which each entry keeps alive: hashing a dtype is slow.
_known: dict[int, tuple[int, str, int, object]] = {}


@overload
def empty(shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]) -> NDArray[_Scalar]: ...
@overload
def empty(shape: _Shape, dtype: DTypeLike | None = ...) -> NDArray[Any]: ...
@overload  # Last, since without torch a type checker lets it match anything.
def empty(shape: _Shape, dtype: "torch.dtype") -> "torch.Tensor": ...
def empty(shape: _Shape, dtype: Any = float) -> Any:
    """Make an array in memory that other ranks on this host can map.

    A torch dtype gives a tensor, and any other a NumPy array. `send(x, dst, copy=False)` hands its
    pages over without copying them. As with `np.empty`, its contents are arbitrary.
    """
    if known := _known.get(id(dtype)):
        try:
            if (array := _core.shared_array(known[0], known[1], known[2], shape)) is not None:
                return array
        except MemoryError:
            pass  # It is explained below.
    return _checked_empty(shape, dtype)


def _checked_empty(shape: Any, dtype: Any) -> Any:
    extents = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
    if min(extents, default=0) < 0:
        raise ValueError(f"shape {tuple(extents)} has a negative dimension")
    for library in Library.all():
        if own := library.element(dtype):
            number, (name, itemsize) = library.number, own
            is_constant = True
            break
    else:
        # NumPy alone does not know "bfloat16". An array turns a subarray dtype into dimensions.
        element = np.empty(0, numpy_dtype(dtype) if isinstance(dtype, str) else dtype)
        extents += element.shape[1:]
        number, name, itemsize = _core.NUMPY_NUMBER, dtype_name(element.dtype), element.itemsize
        is_plain = element.ndim == 1 and element.dtype.names is None  # Fields can be renamed.
        is_constant = is_plain and isinstance(dtype, str | type | np.dtype)
    if is_constant:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[id(dtype)] = number, name, itemsize, dtype
    try:
        array = _core.shared_array(number, name, itemsize, tuple(extents))
    except MemoryError:
        nbytes = math.prod(extents) * itemsize
        raise MemoryError(f"no memory for {nbytes} bytes of shape {tuple(extents)}") from None
    if array is None:
        raise ValueError(f"shape {tuple(extents)} is too large")
    return array
