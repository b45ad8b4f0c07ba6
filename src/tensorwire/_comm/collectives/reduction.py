"""Plans that combine the ranks' data. Small arrays take few rounds; large ones move few bytes.

Each host combines its ranks' data in rank order, and only that crosses to other hosts. The order of
the operands is fixed by the plan, never by which message came first, so a result has the same bits
on every rank and in every run.
"""

import math
from collections.abc import Sequence

from tensorwire._comm.collectives import between_hosts
from tensorwire._comm.collectives.arithmetic import Arithmetic
from tensorwire._comm.collectives.movement import meeting
from tensorwire._comm.collectives.on_host import (
    only_from,
    piece_for_each,
    reduce_rows,
    share_rows,
)
from tensorwire._comm.collectives.parts import Cut
from tensorwire._comm.collectives.placement import Placement
from tensorwire._comm.collectives.steps import (
    MOST_IN_ONE_ROUND,
    SMALL_BYTES,
    WAIT,
    Layout,
    Phase,
    Scratch,
    Span,
    Step,
    binomial_tree,
    borrow,
    cached_plan,
    combine,
    consecutive,
    even_counts,
    piecewise,
    recv,
    send,
)
from tensorwire._core import READ, WRITTEN, Plan

_SMALLEST_PART = 2048  # Less is not worth a message of its own.


@cached_plan
def all_reduce(place: Placement, layout: Layout, op: str) -> Plan:
    dtype, shape, itemsize = layout
    arithmetic, count = Arithmetic(op, dtype, place.size), math.prod(shape)
    phases = all_reduce_phases(place, Span(0, 0, count * itemsize), itemsize, arithmetic)
    return arithmetic.plan(place, f"all_reduce(op={op}) of {dtype}[{count}]", WRITTEN, phases)


def all_reduce_phases(
    place: Placement, x: Span, itemsize: int, arithmetic: Arithmetic
) -> list[Phase]:
    fits_one_round = place.size <= MOST_IN_ONE_ROUND and x.nbytes * (place.size - 1) <= SMALL_BYTES
    if not x.nbytes:
        return [(1, meeting(place))]
    if place.is_one_host and fits_one_round:
        return [(1, _all_at_once(place, x, arithmetic))]
    if _is_small(place, x):
        return [(1, _through_leaders(place, x, arithmetic))]
    if not place.is_one_host:
        return between_hosts.all_reduce(place, x, itemsize, arithmetic)
    phases = []
    for repeats, pieces in piecewise(x.cut(place.size, itemsize), piece_for_each(place)):
        steps = _reduce_own_piece(place, pieces, pieces[place.rank], arithmetic, Scratch())
        phases.append((repeats, steps + share_rows(place, [pieces])))
    return phases


@cached_plan
def reduce(place: Placement, root: int, layout: Layout, op: str) -> Plan:
    dtype, shape, itemsize = layout
    arithmetic, count = Arithmetic(op, dtype, place.size), math.prod(shape)
    x = Span(0, 0, count * itemsize)
    if not count:
        phases = [(1, meeting(place))]
    elif _is_small(place, x):
        phases = [(1, _up_the_tree(place, root, x, arithmetic))]
    elif place.is_one_host:
        phases = _reduce_on_one_host(place, root, count, itemsize, arithmetic)
    else:
        phases = between_hosts.reduce(place, root, x, itemsize, arithmetic)
    call = f"reduce(root={root}, op={op}) of {dtype}[{count}]"
    return arithmetic.plan(place, call, WRITTEN if place.rank == root else READ, phases)


@cached_plan
def reduce_scatter(place: Placement, layout: Layout, given: Cut, op: str) -> Plan:
    """Buffer 0 is the output."""
    dtype, shape, itemsize = layout
    arithmetic = Arithmetic(op, dtype, place.size)
    given.check_part(place.rank, dtype, math.prod(shape))
    spans = [*given.spans(1), Span(0, 0, given.counts[place.rank] * itemsize)]
    if not any(given.counts):
        phases = [(1, meeting(place))]
    elif place.is_one_host:
        phases = [
            (repeats, _reduce_own_piece(place, pieces, out, arithmetic, Scratch(), paces=True))
            for repeats, (*pieces, out) in piecewise(spans, piece_for_each(place))
        ]
    else:
        phases = between_hosts.reduce_scatter(place, spans, arithmetic)
    call, roles = f"reduce_scatter(op={op}) of {given}", WRITTEN + given.roles(READ)
    return arithmetic.plan(place, call, roles, phases, (spans[place.rank], spans[-1]))


def _is_small(place: Placement, x: Span) -> bool:
    if place.is_one_host:
        return x.nbytes <= _SMALLEST_PART * place.size
    return x.nbytes <= max(SMALL_BYTES, _SMALLEST_PART * len(place.ranks_on))


def _reduce_own_piece(
    place: Placement,
    pieces: Sequence[Span],
    out: Span,
    arithmetic: Arithmetic,
    scratch: Scratch,
    paces: bool = False,
) -> list[Step]:
    steps = reduce_rows(place, [pieces], [out], arithmetic, scratch, paces)
    return steps + arithmetic.finish(out, place.size)


def _reduce_on_one_host(
    place: Placement, root: int, count: int, itemsize: int, arithmetic: Arithmetic
) -> list[Phase]:
    # The root receives every result, so it takes no part of its own unless it has to.
    size, piece = place.size, piece_for_each(place)
    counts = list(even_counts(count, size - 1)) if size > 2 else [0] * (size - 1)
    counts.insert(root, count - sum(counts))
    phases = []
    for repeats, pieces in piecewise(consecutive(0, counts, itemsize), piece):
        scratch, mine = Scratch(), pieces[place.rank]
        out = mine if place.rank == root else scratch.take(piece).part(0, mine.nbytes)
        steps = _reduce_own_piece(place, pieces, out, arithmetic, scratch, paces=True)
        if place.rank == root:
            steps += [recv(peer, pieces[peer]) for peer in place.neighbours if pieces[peer].nbytes]
        elif mine.nbytes:
            steps.append(send(root, out))
        phases.append((repeats, steps))
    return phases


def _all_at_once(place: Placement, x: Span, arithmetic: Arithmetic) -> list[Step]:
    """Every rank posts its array, and combines them all."""
    others = [peer for peer in range(place.size) if peer != place.rank]
    scratch = Scratch()
    terms = [scratch.take(x.nbytes) for _ in range(place.size)]
    receive = recv if arithmetic.halvings else borrow
    steps = [send(peer, x) for peer in place.neighbours]
    steps += [*(receive(peer, terms[peer]) for peer in others), WAIT]
    steps += arithmetic.combine_raw(terms, place.rank, x, x, scratch)
    return steps + arithmetic.finish(x, place.size)


def _through_leaders(place: Placement, x: Span, arithmetic: Arithmetic) -> list[Step]:
    scratch, leader = Scratch(), place.near[0]
    row = only_from(place.near, leader, x)
    theirs = scratch.take(x.nbytes)
    steps = reduce_rows(place, [row], [x], arithmetic, scratch)
    if place.rank == leader:
        steps += _recursive_doubling([ranks[0] for ranks in place.ranks_on], leader, x, theirs)
        steps += arithmetic.finish(x, place.size)
    return steps + share_rows(place, [row])


def _recursive_doubling(ranks: Sequence[int], rank: int, x: Span, theirs: Span) -> list[Step]:
    """Pairs swap and combine everything, at twice the distance in each round.

    That needs a power of two. Each rank beyond the largest one has a partner stand in for it.
    """
    own, core = ranks.index(rank), 1 << (len(ranks).bit_length() - 1)
    if own >= core:
        return [send(ranks[own - core], x), WAIT, recv(ranks[own - core], x), WAIT]
    extra = ranks[own + core : own + core + 1]
    steps = [step for peer in extra for step in (recv(peer, theirs), WAIT, combine(x, x, theirs))]
    for level in range(core.bit_length() - 1):
        other = own ^ (1 << level)
        left, right = (x, theirs) if own < other else (theirs, x)
        steps += send(ranks[other], x), recv(ranks[other], theirs), WAIT, combine(x, left, right)
    return steps + [step for peer in extra for step in (send(peer, x), WAIT)]


def _up_the_tree(place: Placement, root: int, x: Span, arithmetic: Arithmetic) -> list[Step]:
    leaders = [ranks[0] for ranks in place.led_by(root)]
    leader = next(rank for rank in leaders if place.hosts[rank] == place.host)
    scratch = Scratch()
    total, theirs = x if place.rank == root else scratch.take(x.nbytes), scratch.take(x.nbytes)
    steps = reduce_rows(place, [only_from(place.near, leader, x)], [total], arithmetic, scratch)
    if place.rank != leader:
        return steps
    parent, children = binomial_tree(leaders, leader)
    for child in reversed(children):
        steps += recv(child, theirs), WAIT, combine(total, total, theirs)
    return steps + (arithmetic.finish(x, place.size) if parent is None else [send(parent, total)])
