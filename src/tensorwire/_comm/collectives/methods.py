"""The communicator's collectives."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

from tensorwire._base.errors import Error
from tensorwire._base.sentinels import DEFAULT, Timeout
from tensorwire._comm.collectives import calls, movement
from tensorwire._comm.collectives.arithmetic import Op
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

    def barrier(self, *, timeout: Timeout = DEFAULT) -> None:
        """Return once every member has called this."""
        self._perform(calls.barrier(self), timeout)

    @overload
    def broadcast(
        self, value: None = None, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> Any: ...
    @overload
    def broadcast(
        self, value: T | None, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> T: ...
    def broadcast(
        self,
        value: object = None,
        root: int = 0,
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> Any:
        """Return the root's `value` on every rank. The others' is ignored."""
        return self._perform(calls.broadcast(self, value, root), timeout, stream)

    def broadcast_into(
        self, x: T, root: int = 0, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Fill `x`, an array or a tree of arrays, with the root's. Return it."""
        return self._perform(calls.broadcast_into(self, x, root), timeout, stream)

    def gather(
        self, value: T, root: int = 0, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> list[T] | None:
        """Return the list of every rank's `value` on the root, and `None` on the others."""
        return self._perform(calls.gather(self, value, root), timeout, stream)

    def all_gather(self, value: T, *, timeout: Timeout = DEFAULT, stream: object = None) -> list[T]:
        """Return the list of every rank's `value`."""
        return self._perform(calls.all_gather(self, value), timeout, stream)

    def scatter(
        self,
        values: Sequence[Any] | None = None,
        root: int = 0,
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> Any:
        """Return the root's `values[r]` on rank r. The others' `values` is ignored."""
        return self._perform(calls.scatter(self, values, root), timeout, stream)

    def all_to_all(
        self, values: Sequence[T], *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> list[T]:
        """Send `values[r]` to rank r. Return the list of what each rank sent here."""
        return self._perform(calls.all_to_all(self, values), timeout, stream)

    def all_reduce(
        self, x: T, op: Op = "sum", *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Combine every rank's `x` in place, to the same bits on all. Return it.

        `op` is sum, prod, min, max, mean (not for integers), and, or or xor.
        """
        # Going through `_perform` would double the time that a small array spends in Python.
        self._run(self._plan_for(calls.plan_all_reduce, x, op), (x,), timeout, stream)
        return x

    def reduce(
        self,
        x: T,
        root: int = 0,
        op: Op = "sum",
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> T:
        """Combine every rank's `x` in the root's. The others' is unchanged. Return it."""
        return self._perform(calls.reduce(self, x, root, op), timeout, stream)

    def scan(
        self,
        x: T,
        op: Op = "sum",
        exclusive: bool = False,
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> T:
        """Combine the `x` of ranks 0 to r in rank r's, and return it.

        With `exclusive`, rank r's own is left out and rank 0 gets the op's identity.
        """
        return self._perform(calls.scan(self, x, op, exclusive), timeout, stream)

    def reduce_scatter(
        self, x: T, op: Op = "sum", *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Combine every rank's `x`; return this rank's part of axis 0, as by `np.array_split`."""
        return self._perform(calls.reduce_scatter(self, x, op, stream), timeout, stream)

    def gather_into(
        self, out: T, x: object, root: int = 0, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Put rank r's `x` in part r of the root's `out`. The others' `out` is ignored."""
        return self._perform(calls.gather_into(self, out, x, root), timeout, stream)

    def all_gather_into(
        self, out: T, x: object, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Put rank r's `x` in part r of every rank's `out`."""
        return self._perform(calls.all_gather_into(self, out, x), timeout, stream)

    def scatter_into(
        self, out: T, x: object, root: int = 0, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Put part r of the root's `x` in rank r's `out`. The others' `x` is ignored."""
        return self._perform(calls.scatter_into(self, out, x, root), timeout, stream)

    def all_to_all_into(
        self, out: T, x: object, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Put part r of rank s's `x` in part s of rank r's `out`."""
        return self._perform(calls.all_to_all_into(self, out, x), timeout, stream)

    def reduce_scatter_into(
        self,
        out: T,
        x: object,
        op: Op = "sum",
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> T:
        """Combine part r of every rank's `x` in rank r's `out`."""
        return self._perform(calls.reduce_scatter_into(self, out, x, op), timeout, stream)

    def ibarrier(self) -> Request[None]:
        """Start a `barrier`."""
        return self._begin(calls.barrier(self))

    def ibroadcast(
        self, value: object = None, root: int = 0, *, stream: object = None
    ) -> Request[Any]:
        """Start a `broadcast`."""
        return self._begin(calls.broadcast(self, value, root), stream)

    def ibroadcast_into(self, x: T, root: int = 0, *, stream: object = None) -> Request[T]:
        """Start a `broadcast_into`."""
        return self._begin(calls.broadcast_into(self, x, root), stream)

    def igather(self, value: T, root: int = 0, *, stream: object = None) -> Request[list[T] | None]:
        """Start a `gather`."""
        return self._begin(calls.gather(self, value, root), stream)

    def iall_gather(self, value: T, *, stream: object = None) -> Request[list[T]]:
        """Start an `all_gather`."""
        return self._begin(calls.all_gather(self, value), stream)

    def iscatter(
        self, values: Sequence[Any] | None = None, root: int = 0, *, stream: object = None
    ) -> Request[Any]:
        """Start a `scatter`."""
        return self._begin(calls.scatter(self, values, root), stream)

    def iall_to_all(self, values: Sequence[T], *, stream: object = None) -> Request[list[T]]:
        """Start an `all_to_all`."""
        return self._begin(calls.all_to_all(self, values), stream)

    def iall_reduce(self, x: T, op: Op = "sum", *, stream: object = None) -> Request[T]:
        """Start an `all_reduce`."""
        return self._begin(calls.all_reduce(self, x, op), stream)

    def ireduce(self, x: T, root: int = 0, op: Op = "sum", *, stream: object = None) -> Request[T]:
        """Start a `reduce`."""
        return self._begin(calls.reduce(self, x, root, op), stream)

    def iscan(
        self, x: T, op: Op = "sum", exclusive: bool = False, *, stream: object = None
    ) -> Request[T]:
        """Start a `scan`."""
        return self._begin(calls.scan(self, x, op, exclusive), stream)

    def ireduce_scatter(self, x: T, op: Op = "sum", *, stream: object = None) -> Request[T]:
        """Start a `reduce_scatter`."""
        return self._begin(calls.reduce_scatter(self, x, op, stream), stream)

    def igather_into(
        self, out: T, x: object, root: int = 0, *, stream: object = None
    ) -> Request[T]:
        """Start a `gather_into`."""
        return self._begin(calls.gather_into(self, out, x, root), stream)

    def iall_gather_into(self, out: T, x: object, *, stream: object = None) -> Request[T]:
        """Start an `all_gather_into`."""
        return self._begin(calls.all_gather_into(self, out, x), stream)

    def iscatter_into(
        self, out: T, x: object, root: int = 0, *, stream: object = None
    ) -> Request[T]:
        """Start a `scatter_into`."""
        return self._begin(calls.scatter_into(self, out, x, root), stream)

    def iall_to_all_into(self, out: T, x: object, *, stream: object = None) -> Request[T]:
        """Start an `all_to_all_into`."""
        return self._begin(calls.all_to_all_into(self, out, x), stream)

    def ireduce_scatter_into(
        self, out: T, x: object, op: Op = "sum", *, stream: object = None
    ) -> Request[T]:
        """Start a `reduce_scatter_into`."""
        return self._begin(calls.reduce_scatter_into(self, out, x, op), stream)
