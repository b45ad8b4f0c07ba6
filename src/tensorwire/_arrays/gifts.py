"""What the native module asks about memory that was given away with `copy=False`."""

import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorwire._arrays import tensors

Strided = tuple[int, Sequence[int], Sequence[int], int]
Footprint = tuple[int, int, Strided | None]

_MOST_WORK = 100_000


def weak_owner(array: Any) -> Callable[[], object] | None:
    """A weak reference to what an array and all its views keep alive, if that is known."""
    while isinstance(array, np.ndarray) and _is_array(array.base):
        array = array.base
    if tensors.is_tensor(array):
        return weakref.ref(array.untyped_storage())
    return weakref.ref(array) if isinstance(array, np.ndarray) else None


def overlap(owner: Callable[[], Any] | None, given: Footprint, used: Footprint) -> bool:
    """Whether two arrays whose bounds overlap share a byte. Two columns of a matrix do not."""
    storage = owner and owner()
    # A torch storage that is resized lives on at another address.
    if hasattr(storage, "data_ptr") and not _holds(storage, given[0]):
        return False
    try:
        return bool(np.shares_memory(_stand_in(given), _stand_in(used), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


def _holds(storage: Any, address: int) -> bool:
    try:
        return bool(0 <= address - storage.data_ptr() < storage.nbytes())
    except RuntimeError:  # A wrapper's storage has no address.
        return False


def _stand_in(footprint: Footprint) -> np.ndarray[Any, Any]:
    """An array with this footprint, whose memory must not be read."""
    lowest, highest, strided = footprint
    address, shape, strides, itemsize = strided or (lowest, [highest - lowest], [1], 1)
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
