"""Plans for scans. The order of the ranks decides which data crosses between hosts."""

import math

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
        phases = [(1, _doubling_scan(rank, size, whole, arithmetic, exclusive))]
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


def _doubling_scan(
    rank: int, size: int, x: Span, arithmetic: Arithmetic, exclusive: bool
) -> list[Step]:
    """After round k, `covered` combines this rank's data with that of the 2**k - 1 before it."""
    theirs, spare = _two_slots(x.nbytes)
    covered = spare if exclusive else x
    steps = arithmetic.prepare(x) + ([copy(covered, x)] if exclusive else [])
    for level in range((size - 1).bit_length()):
        hop = 1 << level
        if rank + hop < size:
            steps.append(send(rank + hop, covered))
        if rank >= hop:
            steps += recv(rank - hop, theirs), WAIT, combine(covered, theirs, covered)
            if exclusive:
                steps.append(combine(x, theirs, x) if level else copy(x, theirs))
    terms = rank if exclusive else rank + 1
    return [*steps, WAIT, *(arithmetic.finish(x, terms) if terms else [])]


def _chain_scan(
    rank: int, size: int, piece: Span, arithmetic: Arithmetic, exclusive: bool
) -> list[Step]:
    """Pieces flow from each rank to the next, so that all work at once and each byte moves once."""
    theirs, spare = _two_slots(piece.nbytes)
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


def _two_slots(nbytes: int) -> tuple[Span, Span]:
    scratch = Scratch()
    return scratch.take(nbytes), scratch.take(nbytes)
