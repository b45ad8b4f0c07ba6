"""Changing state together with a native call, although a signal handler may raise.

CPython runs handlers, and switches threads, in three places: on entering a Python function, at a
backward jump, and after calling anything that is not a Python function (or calling with `*`).
Assignments, operators, subscripts, unpacking and returning have no such place. So statements with
no call and no loop among them are one step, and `return` hands a value to the caller's assignment.

A handler that raises at a backward jump can skip the `with` or `try` directly around the loop, so
a loop that runs under a lock gets a function of its own.
"""

from collections.abc import Callable
from itertools import starmap
from typing import TypeVar, TypeVarTuple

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
