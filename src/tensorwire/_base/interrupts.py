"""Changing state together with a native call, although a signal handler may raise.

CPython runs handlers, and switches threads, in three places: on entering a Python function, at a
backward jump, and after calling anything that is not a Python function (or calling with `*`).
Assignments, operators, subscripts, unpacking and returning have no such place. So statements with
no call and no loop among them are one step, and `return` hands a value to the caller's assignment.

A handler that raises at a backward jump can skip the `with` or `try` around the loop, so such a
loop gets a function of its own, as a test checks. From Python 3.14 a `with` calls
`__enter__` as it would any function, so one that must be undone may not be native (see locks.py).
"""

import inspect
import traceback
from collections.abc import Callable, Generator, Iterator
from itertools import starmap
from typing import TypeVar, TypeVarTuple

from tensorwire._base import errors

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def begin_step(function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Call a native function, and run no handler between its return and the caller's next call.

    If this raises, the function either was not called or raised by itself.

        begin_step(group.isend, value, peer)
        self._sent += 1
    """
    [result] = starmap(function, (arguments,))
    return result


def when_dropped(calls: Iterator[object], if_no_memory: Iterator[object] | None = None) -> object:
    """An object that, once freed, runs through `calls`: a `map` or `starmap` of a native function.

    A finalizer written as a function would begin with a place for a handler, which could then skip
    the calls, and whose exception would be swallowed. A generator that is freed has no such place.
    """
    waiting = _wait_for_drop(calls, if_no_memory or iter(()), errors.ClosedError)
    begin_step(next, waiting)
    return waiting


def _wait_for_drop(
    calls: Iterator[object], if_no_memory: Iterator[object], harmless: type[Exception]
) -> Generator[None, None, None]:
    try:
        yield
    finally:
        try:
            [*_] = calls
        except MemoryError:
            [*_] = if_no_memory
        except harmless:  # The communicator has closed, or this is a forked child.
            pass


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler is a function that was given the very frame that it was called from."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names, rest, _, values = inspect.getargvalues(frame)
        more = values.get(rest or "")
        arguments = [*map(values.get, names), *(more if type(more) is tuple else ())]
        if frame.f_back is not None and any(one is frame.f_back for one in arguments):
            return True
    return False
