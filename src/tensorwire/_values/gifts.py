"""What the native module asks about memory that was given away with `copy=False`."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire._values.library import Library


def weak_owner(array: Any) -> Callable[[], object] | None:
    """A weak reference to what an array and all its views keep alive, if that is known."""
    owner = None
    while (library := Library.find(array)) and (inner := library.memory_owner(array)) is not None:
        owner, array = inner, array.base if isinstance(array, np.ndarray) else None
    return None if owner is None else weakref.ref(owner)


def has_moved(owner: Callable[[], Any], address: int) -> bool:
    """A torch storage that is resized lives on at another address."""
    storage = owner()
    try:
        return hasattr(storage, "data_ptr") and not (
            0 <= address - storage.data_ptr() < storage.nbytes()
        )
    except RuntimeError:  # A wrapper's storage has no address.
        return True
