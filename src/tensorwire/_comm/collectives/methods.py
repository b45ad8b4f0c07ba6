"""Running a prepared collective. The methods for each are native, and `calls` plans them."""

from contextlib import suppress
from typing import TypeVar

from tensorwire._base.errors import Error
from tensorwire._base.sentinels import DEFAULT, Timeout
from tensorwire._comm.collectives import movement
from tensorwire._comm.collectives.calls import Call
from tensorwire._core import Endpoint, Request

T = TypeVar("T")


class Collectives(Endpoint):
    """Calls that every member makes, in the same order.

    After an error in one, its arrays are unspecified and this communicator's later collectives
    raise. Each has a form that starts with `i` and returns a `Request` for the same result.
    Arrays on a GPU are ordered with `stream`, or else with the current one.

    Those that take `out` fill it and return it. The side that has a part for each rank is one
    array, cut evenly in C order, or a list of arrays, which may differ in size.
    """

    def _perform(self, call: Call[T], timeout: Timeout = DEFAULT, stream: object = None) -> T:
        """Run what `prepare` made, as its blocking method would."""
        plan, buffers, finish = call
        return finish(self._run(plan, buffers, timeout, stream))

    def _begin(self, call: Call[T], stream: object = None) -> Request[T]:
        """Start what `prepare` made, as its `i` method would."""
        return self._start(*call, stream)

    def _break_off(self, call: str) -> None:
        """Fail the next collective, and every later one, on all members. Errors name `call`."""
        if self.size > 1:
            with suppress(Error):
                self._run(movement.never_finished(self.rank, self.size, call), (), 0, None)
