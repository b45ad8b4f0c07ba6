"""Locks that raise `MemoryError` when there is no memory for them.

Python raises `RuntimeError` then, which code that outlasts a shortage would take for a fault.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeAlias, TypeVar

if TYPE_CHECKING:  # Before Python 3.13 these are functions.
    Lock: TypeAlias = threading.Lock
    RLock: TypeAlias = threading.RLock

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_NO_ROOM = ("can't allocate lock",), ("can't allocate read lock",)


def allocating(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call what makes a lock inside, as an import, `open` and the wait for an event do.

    If there is no memory for the lock, it raises `MemoryError` instead of `RuntimeError`.
    """
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if error.args in _NO_ROOM:
            raise MemoryError("there is no memory for a lock") from None
        raise


def new_lock() -> "Lock":
    """A `threading.Lock`, or `MemoryError` where Python raises `RuntimeError`."""
    return allocating(threading.Lock)


def new_rlock() -> "RLock":
    """A `threading.RLock`, or `MemoryError` where Python raises `RuntimeError`."""
    return allocating(threading.RLock)
