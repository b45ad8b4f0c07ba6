"""Locks that Ctrl-C cannot leak, and that raise `MemoryError` when there is no memory for them.

Python raises `RuntimeError` then, which code that outlasts a shortage would take for a fault.
"""

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeAlias, TypeVar, cast

if TYPE_CHECKING:  # Before Python 3.13 these are functions.
    Lock: TypeAlias = threading.Lock
    RLock: TypeAlias = threading.RLock

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Lock = TypeVar("_Lock", bound="Lock | RLock")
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


class _Guarded:
    """Python 3.14 runs handlers after a native `__enter__`, before the `with` would release it.

    It runs none as a Python function returns (see interrupts.py). It does run them on entering
    one, so `__exit__` stays the lock's own.
    """

    __slots__ = ("__exit__", "__weakref__", "_lock", "acquire", "release")

    def __init__(self, lock: "Lock | RLock") -> None:
        self._lock, self.__exit__ = lock, lock.__exit__
        self.acquire, self.release = lock.acquire, lock.release

    def __enter__(self) -> bool:
        [is_held] = map(self.acquire, (True,))
        return is_held

    def __getattr__(self, name: str) -> object:
        return getattr(self._lock, name)


def _new(kind: Callable[[], _Lock]) -> _Lock:
    lock = allocating(kind)
    return cast(_Lock, _Guarded(lock)) if sys.version_info >= (3, 14) else lock


def new_lock() -> "Lock":
    """A lock like `threading.Lock`, which Ctrl-C cannot leave held by a `with`.

    Raises `MemoryError` where Python raises `RuntimeError`.
    """
    return _new(threading.Lock)


def new_rlock() -> "RLock":
    """As `new_lock`, for `threading.RLock`."""
    return _new(threading.RLock)
