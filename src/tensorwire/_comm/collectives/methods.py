"""The communicator's collectives."""

from collections.abc import Sequence
from typing import Any, TypeVar

from tensorwire._comm.collectives import calls
from tensorwire._core import DEFAULT, Default, Endpoint, Request

T = TypeVar("T")
Timeout = float | Default | None


class Collectives(Endpoint):
    """Calls that every member makes, in the same order.

    After an error in one, its arrays are unspecified and this communicator's later collectives
    raise. Each has a form that starts with `i` and returns a `Request` for the same result.
    Arrays on a GPU are ordered with `stream`, or else with the current one.
    """

    def _perform(self, call: calls.Call, timeout: Timeout = DEFAULT, stream: object = None) -> Any:
        plan, buffers, finish = call
        return finish(self._run(plan, buffers, timeout, stream))

    def _begin(self, call: calls.Call, stream: object = None) -> Request[Any]:
        return self._start(*call, stream)

    def barrier(self, *, timeout: Timeout = DEFAULT) -> None:
        """Return once every member has called this."""
        self._perform(calls.barrier(self), timeout)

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
        self._perform(calls.broadcast_into(self, x, root), timeout, stream)
        return x

    def gather(
        self, value: object, root: int = 0, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> Any:
        """Return the list of every rank's `value` on the root, and `None` on the others."""
        return self._perform(calls.gather(self, value, root), timeout, stream)

    def all_gather(
        self, value: object, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> list[Any]:
        """Return the list of every rank's `value`."""
        values: list[Any] = self._perform(calls.all_gather(self, value), timeout, stream)
        return values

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
        self, values: Sequence[Any], *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> list[Any]:
        """Send `values[r]` to rank r. Return the list of what each rank sent here."""
        arrived: list[Any] = self._perform(calls.all_to_all(self, values), timeout, stream)
        return arrived

    def all_reduce(
        self, x: T, op: str = "sum", *, timeout: Timeout = DEFAULT, stream: object = None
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
        op: str = "sum",
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> T:
        """Combine every rank's `x` in the root's. The others' is unchanged. Return it."""
        self._perform(calls.reduce(self, x, root, op), timeout, stream)
        return x

    def scan(
        self,
        x: T,
        op: str = "sum",
        exclusive: bool = False,
        *,
        timeout: Timeout = DEFAULT,
        stream: object = None,
    ) -> T:
        """Combine the `x` of ranks 0 to r in rank r's, and return it.

        With `exclusive`, rank r's own is left out and rank 0 gets the op's identity.
        """
        self._perform(calls.scan(self, x, op, exclusive), timeout, stream)
        return x

    def reduce_scatter(
        self, x: T, op: str = "sum", *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> T:
        """Combine every rank's `x`; return this rank's part of axis 0, as by `np.array_split`."""
        part: T = self._perform(calls.reduce_scatter(self, x, op, stream), timeout, stream)
        return part

    def ibarrier(self) -> Request[Any]:
        """Start a `barrier`."""
        return self._begin(calls.barrier(self))

    def ibroadcast(
        self, value: object = None, root: int = 0, *, stream: object = None
    ) -> Request[Any]:
        """Start a `broadcast`."""
        return self._begin(calls.broadcast(self, value, root), stream)

    def ibroadcast_into(self, x: object, root: int = 0, *, stream: object = None) -> Request[Any]:
        """Start a `broadcast_into`."""
        return self._begin(calls.broadcast_into(self, x, root), stream)

    def igather(self, value: object, root: int = 0, *, stream: object = None) -> Request[Any]:
        """Start a `gather`."""
        return self._begin(calls.gather(self, value, root), stream)

    def iall_gather(self, value: object, *, stream: object = None) -> Request[Any]:
        """Start an `all_gather`."""
        return self._begin(calls.all_gather(self, value), stream)

    def iscatter(
        self, values: Sequence[Any] | None = None, root: int = 0, *, stream: object = None
    ) -> Request[Any]:
        """Start a `scatter`."""
        return self._begin(calls.scatter(self, values, root), stream)

    def iall_to_all(self, values: Sequence[Any], *, stream: object = None) -> Request[Any]:
        """Start an `all_to_all`."""
        return self._begin(calls.all_to_all(self, values), stream)

    def iall_reduce(self, x: object, op: str = "sum", *, stream: object = None) -> Request[Any]:
        """Start an `all_reduce`."""
        return self._begin(calls.all_reduce(self, x, op), stream)

    def ireduce(
        self, x: object, root: int = 0, op: str = "sum", *, stream: object = None
    ) -> Request[Any]:
        """Start a `reduce`."""
        return self._begin(calls.reduce(self, x, root, op), stream)

    def iscan(
        self, x: object, op: str = "sum", exclusive: bool = False, *, stream: object = None
    ) -> Request[Any]:
        """Start a `scan`."""
        return self._begin(calls.scan(self, x, op, exclusive), stream)

    def ireduce_scatter(self, x: object, op: str = "sum", *, stream: object = None) -> Request[Any]:
        """Start a `reduce_scatter`."""
        return self._begin(calls.reduce_scatter(self, x, op, stream), stream)
