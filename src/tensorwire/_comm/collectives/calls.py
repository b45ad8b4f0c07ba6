"""Each collective's arguments, checked and bound to a plan. Nothing here communicates.

Those that fill given arrays take the output first. They compare dtypes and element counts, not
shapes, and the parts of different ranks may differ in size. An input that overlaps an output is
copied aside, unless just this rank's own part is in place. Outputs may not overlap each other.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from operator import itemgetter
from typing import Any, TypeVar

from tensorwire._comm.collectives import arithmetic, broadcasts, movement, reduction, scans
from tensorwire._comm.collectives.arithmetic import Op
from tensorwire._comm.collectives.parts import Split, cut
from tensorwire._comm.collectives.steps import checked_root, even_counts
from tensorwire._core import Endpoint, Plan, describe
from tensorwire._values.library import Library
from tensorwire._values.taking import Take
from tensorwire._values.trees import is_tree

T = TypeVar("T")
# A plan, its buffers, and what makes the result out of the values that arrive.
Call = tuple[Plan, tuple[Any, ...], Callable[[list[Any]], T]]
"""A collective that has been checked, for `run_collective` or `start_collective`."""

_only_value = itemgetter(0)


def _always(result: T) -> Callable[[list[Any]], T]:
    return lambda _: result


_nothing = _always(None)


def _one_for_each(values: Sequence[Any] | None, size: int) -> tuple[Any, ...]:
    if values is None or isinstance(values, Mapping | Set | str | bytes | bytearray):
        raise TypeError(f"expected a list with a value for each rank, not {type(values).__name__}")
    if len(values) != size:
        raise ValueError(f"expected a value for each of {size} ranks, got {len(values)}")
    return tuple(values)


def then(call: Call[Any], function: Callable[[Any], T]) -> Call[T]:
    """The same call, whose result is `function` of its own. That may run more than once."""
    plan, buffers, finish = call
    return plan, buffers, lambda values: function(finish(values))


def barrier(comm: Endpoint) -> Call[None]:
    """Prepare `comm.barrier`."""
    return movement.barrier(comm._placement), (), _nothing


def broadcast(comm: Endpoint, value: object, root: int) -> Call[Any]:
    """Prepare `comm.broadcast`."""
    root = checked_root(root, comm.size)
    plan = broadcasts.of_value(comm._placement, root, False)
    return (plan, (value,), _always(value)) if comm.rank == root else (plan, (), _only_value)


def broadcast_into(comm: Endpoint, x: T, root: int) -> Call[T]:
    """Prepare `comm.broadcast_into`."""
    root = checked_root(root, comm.size)
    if is_tree(x):
        # One that has plain leaves arrives as a new tree too.
        plan = broadcasts.of_value(comm._placement, root, True)
        return plan, (x,), lambda values: values[0] if values else x
    plan = broadcasts.of_array(comm._placement, root, describe(x, comm.rank != root))
    return plan, (x,), _always(x)


def gather(comm: Endpoint, value: T, root: int) -> Call[list[T] | None]:
    """Prepare `comm.gather`."""
    root = checked_root(root, comm.size)
    finish = list if comm.rank == root else _nothing
    return movement.gather(comm._placement, root), (value,), finish


def all_gather(comm: Endpoint, value: T) -> Call[list[T]]:
    """Prepare `comm.all_gather`."""
    return movement.all_gather(comm._placement), (value,), list


def scatter(comm: Endpoint, values: Sequence[Any] | None, root: int) -> Call[Any]:
    """Prepare `comm.scatter`."""
    root = checked_root(root, comm.size)
    buffers = _one_for_each(values, comm.size) if comm.rank == root else ()
    return movement.scatter(comm._placement, root), buffers, _only_value


def all_to_all(comm: Endpoint, values: Sequence[Any]) -> Call[list[Any]]:
    """Prepare `comm.all_to_all`."""
    return movement.all_to_all(comm._placement), _one_for_each(values, comm.size), list


def all_reduce(comm: Endpoint, x: T, op: Op) -> Call[T]:
    """Prepare `comm.all_reduce`, of one array and no tree."""
    return reduction.all_reduce(comm._placement, describe(x, True), op), (x,), _always(x)


def reduce(comm: Endpoint, x: T, root: int, op: Op) -> Call[T]:
    """Prepare `comm.reduce`."""
    root = checked_root(root, comm.size)
    layout = describe(x, comm.rank == root)
    return reduction.reduce(comm._placement, root, layout, op), (x,), _always(x)


def scan(comm: Endpoint, x: T, op: Op, exclusive: bool) -> Call[T]:
    """Prepare `comm.scan`."""
    layout = describe(x, True)
    plan = scans.scan(comm._placement, layout, op, bool(exclusive))
    if exclusive and comm.rank == 0:
        identity = arithmetic.identity(op, layout[0], scans.identity_count(layout))
        return plan, (x, identity), _always(x)
    return plan, (x,), _always(x)


def reduce_scatter(comm: Endpoint, x: T, op: Op, stream: object = None) -> Call[T]:
    """Prepare `comm.reduce_scatter`."""
    _, shape, _ = describe(x)
    if not shape:
        raise ValueError("reduce_scatter splits axis 0, which a 0-d array does not have")
    rows = even_counts(shape[0], comm.size)
    counts = [count * math.prod(shape[1:]) for count in rows]
    like = x.array if isinstance(x, Take) else x
    library = Library.of(like)
    out = library.empty_like(like, (rows[comm.rank], *shape[1:]), stream)
    plan, buffers, _ = reduce_scatter_into(comm, out, Split(x, counts), op)
    return plan, buffers, lambda _: library.adopt(out)


def reduce_scatter_into(comm: Endpoint, out: T, x: object, op: Op) -> Call[T]:
    """Prepare `comm.reduce_scatter_into`."""
    given, buffers = cut(x, comm.size, False)
    plan = reduction.reduce_scatter(comm._placement, describe(out, True), given, op)
    return plan, (out, *buffers), _always(out)


def gather_into(comm: Endpoint, out: T, x: object, root: int) -> Call[T]:
    """Prepare `comm.gather_into`."""
    root = checked_root(root, comm.size)
    parts, buffers = cut(out, comm.size, True) if comm.rank == root else (None, ())
    plan = movement.gather_into(comm._placement, root, describe(x), parts)
    return plan, (x, *buffers), _always(out)


def all_gather_into(comm: Endpoint, out: T, x: object) -> Call[T]:
    """Prepare `comm.all_gather_into`."""
    parts, buffers = cut(out, comm.size, True)
    plan = movement.all_gather_into(comm._placement, describe(x), parts)
    return plan, (x, *buffers), _always(out)


def scatter_into(comm: Endpoint, out: T, x: object, root: int) -> Call[T]:
    """Prepare `comm.scatter_into`."""
    root = checked_root(root, comm.size)
    given, buffers = cut(x, comm.size, False) if comm.rank == root else (None, ())
    plan = movement.scatter_into(comm._placement, root, describe(out, True), given)
    return plan, (out, *buffers), _always(out)


def all_to_all_into(comm: Endpoint, out: T, x: object) -> Call[T]:
    """Prepare `comm.all_to_all_into`."""
    given, sources = cut(x, comm.size, False)
    wanted, targets = cut(out, comm.size, True)
    plan = movement.all_to_all_into(comm._placement, given, wanted)
    return plan, sources + targets, _always(out)
