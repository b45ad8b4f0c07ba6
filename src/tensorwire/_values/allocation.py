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
_MOST_DIMENSIONS = 64


@overload
def empty(shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]) -> NDArray[_Scalar]: ...
@overload
def empty(shape: _Shape, dtype: DTypeLike | None = ...) -> NDArray[Any]: ...
@overload  # Last, since without torch a type checker lets it match anything.
def empty(shape: _Shape, dtype: "torch.dtype") -> "torch.Tensor": ...
def empty(shape: _Shape, dtype: Any = float) -> Any:
    """Make an array in memory that other ranks on this host can map.

    A torch dtype gives a tensor, and any other a NumPy array. `send(x, dst, copy=False)` hands its
    pages over without copying them.
    """
    extents = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
    if min(extents, default=0) < 0:
        raise ValueError(f"shape {tuple(extents)} has a negative dimension")
    for library in Library.all():
        if own := library.element(dtype):
            number, (name, itemsize) = library.number, own
            break
    else:
        if isinstance(dtype, str):
            dtype = numpy_dtype(dtype)  # NumPy alone does not know "bfloat16".
        element = np.empty(0, dtype)  # This turns a subarray dtype into dimensions.
        extents += element.shape[1:]
        number, name, itemsize = _core.NUMPY_NUMBER, dtype_name(element.dtype), element.itemsize
    if math.prod(n or 1 for n in extents) * itemsize >= 2**63 or len(extents) > _MOST_DIMENSIONS:
        raise ValueError(f"shape {tuple(extents)} is too large")
    nbytes = math.prod(extents) * itemsize
    try:
        return _core.shared_array(number, name, itemsize, extents, nbytes)
    except MemoryError:
        raise MemoryError(f"no memory for {nbytes} bytes of shape {tuple(extents)}") from None
