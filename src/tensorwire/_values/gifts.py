"""What the native module asks about memory that was given away with `copy=False`."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire._values import tensors


def weak_owner(array: Any) -> Callable[[], object] | None:
    """A weak reference to what an array and all its views keep alive, if that is known."""
    while isinstance(array, np.ndarray) and _is_array(array.base):
        array = array.base
    if tensors.is_tensor(array):
        return weakref.ref(array.untyped_storage())
    return weakref.ref(array) if isinstance(array, np.ndarray) else None


def has_moved(owner: Callable[[], Any], address: int) -> bool:
    """A torch storage that is resized lives on at another address."""
    storage = owner()
    try:
        return hasattr(storage, "data_ptr") and not (
            0 <= address - storage.data_ptr() < storage.nbytes()
        )
    except RuntimeError:  # A wrapper's storage has no address.
        return True


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)
