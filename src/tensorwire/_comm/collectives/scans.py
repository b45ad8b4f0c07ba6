"""Plans for scans. The order of the ranks decides which data crosses between hosts."""

import math
from itertools import groupby

from tensorwire._comm.collectives.arithmetic import Arithmetic
from tensorwire._comm.collectives.placement import Placement
from tensorwire._comm.collectives.steps import (
    POST_BYTES,
    SMALL_BYTES,
    WAIT,
    Layout,
    Scratch,
    Span,
    Step,
    cached_plan,
    combine,
    copy,
    paced,
    piecewise,
    recv,
    send,
)
from tensorwire._core import READ, WRITTEN, Plan

_LEAD_PIECES = 4


@cached_plan
def scan(place: Placement, layout: Layout, op: str, exclusive: bool) -> Plan:
    """In an exclusive scan, rank 0's buffer 1 holds `identity_count` copies of the identity."""
    rank, size, (dtype, shape, itemsize) = place.rank, place.size, layout
    arithmetic, count = Arithmetic(op, dtype, size), math.prod(shape)
    whole = Span(0, 0, count * itemsize)
    if whole.nbytes <= SMALL_BYTES:
        phases = [(1, _small_scan(place, whole, arithmetic, exclusive))]
    else:
        phases = [
            (repeats, _chain_scan(rank, size, piece, arithmetic, exclusive))
            for repeats, (piece,) in piecewise([whole], POST_BYTES)
        ]
        phases = paced(phases, range(rank)[-1:], range(rank + 1, size)[:1], _LEAD_PIECES)
    roles = WRITTEN
    if exclusive and rank == 0:
        roles += READ
        for repeats, (piece,) in piecewise([whole], identity_count(layout) * itemsize):
            phases.append((repeats, [copy(piece, Span(1, 0, piece.nbytes))]))
    call = f"scan(op={op}, exclusive={exclusive}) of {dtype}[{count}]"
    return arithmetic.plan(place, call, roles, phases)


def identity_count(layout: Layout) -> int:
    return max(1, min(math.prod(layout[1]), 4096))


def _small_scan(place: Placement, x: Span, arithmetic: Arithmetic, exclusive: bool) -> list[Step]:
    """Scan each run of consecutive ranks on a host, and then the runs' totals among their last."""
    rank, scratch = place.rank, Scratch()
    runs = [[*run] for _, run in groupby(range(place.size), place.hosts.__getitem__)]
    run = next(run for run in runs if rank <= run[-1])
    theirs, spare, earlier_runs = (scratch.take(x.nbytes) for _ in range(3))
    covered = spare if exclusive else x
    steps = arithmetic.prepare(x) + ([copy(covered, x)] if exclusive else [])
    steps += _doubling(run, rank, covered, theirs, x if exclusive else None)
    if rank == run[-1]:
        needs_earlier = exclusive or len(run) > 1
        lasts = [run[-1] for run in runs]
        steps += _doubling(lasts, rank, covered, theirs, earlier_runs if needs_earlier else None)
    if run[0] > 0:
        if rank == run[-1]:
            steps += [send(peer, earlier_runs) for peer in run[:-1]]
        else:
            steps += recv(run[-1], earlier_runs), WAIT
        if exclusive and rank == run[0]:
            steps.append(copy(x, earlier_runs))
        elif exclusive or rank != run[-1]:
            steps.append(combine(x, earlier_runs, x))
    terms = rank if exclusive else rank + 1
    return [*steps, WAIT, *(arithmetic.finish(x, terms) if terms else [])]


def _doubling(
    ranks: list[int], rank: int, covered: Span, theirs: Span, earlier: Span | None
) -> list[Step]:
    """After round k, `covered` combines this rank's data with that of the 2**k - 1 before it.

    `earlier` gets the same without this rank's own.
    """
    index = ranks.index(rank)
    steps: list[Step] = []
    for level in range((len(ranks) - 1).bit_length()):
        hop = 1 << level
        if index + hop < len(ranks):
            steps.append(send(ranks[index + hop], covered))
        if index >= hop:
            steps += recv(ranks[index - hop], theirs), WAIT, combine(covered, theirs, covered)
            if earlier is not None:
                steps.append(combine(earlier, theirs, earlier) if level else copy(earlier, theirs))
    return steps


def _chain_scan(
    rank: int, size: int, piece: Span, arithmetic: Arithmetic, exclusive: bool
) -> list[Step]:
    """Pieces flow from each rank to the next, so that all work at once and each byte moves once."""
    scratch = Scratch()
    theirs, spare = scratch.take(piece.nbytes), scratch.take(piece.nbytes)
    covered = spare if exclusive and rank else piece
    steps = arithmetic.prepare(piece)
    if rank:
        steps += recv(rank - 1, theirs), WAIT, combine(covered, theirs, piece)
    if rank + 1 < size:
        steps += send(rank + 1, covered), WAIT
    if exclusive and rank:
        steps.append(copy(piece, theirs))
    terms = rank if exclusive else rank + 1
    return steps + (arithmetic.finish(piece, terms) if terms else [])
