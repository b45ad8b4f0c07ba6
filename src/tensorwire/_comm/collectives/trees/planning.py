"""The plan for a tree.

Buffer 0 is all its arrays, in an order that every rank arrives at, with those of one dtype side by
side. Each dtype is reduced as one array would be. Buffer 1 is its numbers, which are gathered
meanwhile into the buffers that follow.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from tensorwire._base import sha256
from tensorwire._comm.collectives import movement, reduction
from tensorwire._comm.collectives.arithmetic import Arithmetic, check_op, is_defined
from tensorwire._comm.collectives.placement import Placement
from tensorwire._comm.collectives.steps import WAIT, Phase, Span, plan_of
from tensorwire._comm.collectives.trees.numbers import Numbers
from tensorwire._comm.collectives.trees.outline import Item, items_of, refusal
from tensorwire._comm.collectives.trees.ties import Tie, overlapping
from tensorwire._core import NEW, READ, WRITTEN, Plan
from tensorwire._values.trees import path_text

_LONGEST_CONTENTS = 128 << 10  # A rank sends them to its peers whenever it stalls.


class Recipe(NamedTuple):
    """How to reduce any tree that has one description and the same ties."""

    plan: Plan
    order: list[int]  # The arrays that make buffer 0, numbered in this rank's order.
    numbers: Numbers | None
    items: int  # The tree's leaves and containers, by which the cache judges its size.


class Section(NamedTuple):
    dtype: str
    itemsize: int
    span: Span


def recipe_for(place: Placement, description: bytes, op: str, ties: Sequence[Tie]) -> Recipe:
    check_op(op)
    items = items_of(description)
    if items[0].kind == "none":
        raise TypeError("expected an array, a number or a tree of them, not None")
    arrays = [item for item in items if item.kind == "array"]
    for array in arrays:
        if not is_defined(op, dtype := array.detail[0]):
            raise refusal(ValueError, array.path, f"op {op!r} is not defined for dtype {dtype}")
    twins = _twins(arrays, ties)
    order, sections = _arrange(arrays, twins)
    items.sort(key=attrgetter("name"))
    numbers = [item for item in items if item.kind == "number"]

    parts = [f"{one.dtype}[{one.span.nbytes // one.itemsize}]" for one in sections]
    summary = _counted(len(arrays), "array") + (f" ({', '.join(parts)})" if parts else "")
    summary += f" and {_counted(len(numbers), 'number')}"
    call = f"all_reduce(op={op}) of {summary}, in the form {_digest(items, twins)}"
    plan = plan_for(place, call, op, sections, bool(numbers), _contents(items, twins))
    return Recipe(plan, order, Numbers(numbers, op) if numbers else None, len(items))


_Twins = dict[tuple[bytes, ...], Item]


def _twins(arrays: Sequence[Item], ties: Sequence[Tie]) -> _Twins:
    """For the name of each array that is left out, the one that is reduced in its place."""
    groups: dict[int, list[Item]] = {}
    for later, first in ties:
        if arrays[later].detail[0] != arrays[first].detail[0]:
            raise overlapping(arrays[later], arrays[first])
        groups.setdefault(first, [arrays[first]]).append(arrays[later])
    ordered = (sorted(group, key=attrgetter("name")) for group in groups.values())
    return {other.name: kept for kept, *others in ordered for other in others}


def _arrange(arrays: Sequence[Item], twins: _Twins) -> tuple[list[int], list[Section]]:
    by_dtype = defaultdict(list)
    for number, array in sorted(enumerate(arrays), key=lambda pair: pair[1].name):
        dtype, shape, itemsize = array.detail
        if 0 not in shape and array.name not in twins:
            by_dtype[dtype, itemsize].append(number)
    order, sections, offset = [], [], 0
    for (dtype, itemsize), members in sorted(by_dtype.items()):
        nbytes = itemsize * sum(math.prod(arrays[number].detail[1]) for number in members)
        order += members
        sections.append(Section(dtype, itemsize, Span(0, offset, nbytes)))
        offset += nbytes
    return order, sections


def plan_for(
    place: Placement,
    call: str,
    op: str,
    sections: Sequence[Section],
    has_numbers: bool,
    contents: str,
) -> Plan:
    phases: list[Phase] = []
    dtypes: list[str] = []
    for dtype, itemsize, span in sections:
        arithmetic = Arithmetic(op, dtype, place.size)
        own: list[Phase] = [(1, [WAIT])] if phases else []  # They all use the same scratch memory.
        own += reduction.all_reduce_phases(place, span, itemsize, arithmetic)
        phases += own
        dtypes += [dtype] * len(own)
    roles = WRITTEN
    if has_numbers:
        first, second = movement.all_gather_rounds(place, 1)
        phases = [(1, first), *phases, (1, [WAIT, *second])]
        dtypes = dtypes[:1] + dtypes
        roles += READ + NEW * place.size
    elif not sections:
        phases = [(1, movement.meeting(place))]
    dtype, op = (dtypes[0], op) if dtypes else ("", "")
    return plan_of(place, call, roles, phases, None, dtype, op, dtypes, contents)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _digest(items: Sequence[Item], twins: _Twins) -> str:
    """It is part of the call, so ranks whose trees differ take nothing from each other."""
    facts = [(one.name, one.kind, one.detail, twins.get(one.name, one).name) for one in items]
    return sha256.digest(ascii(facts).encode()).hex()[:12]


def _contents(items: Sequence[Item], twins: _Twins) -> str:
    lines = [
        f"{one}, tied to x{path_text(twins[one.name].path)}" if one.name in twins else str(one)
        for one in items
    ]
    text = "\n".join(sorted(lines))
    return text if len(text.encode()) <= _LONGEST_CONTENTS else ""
