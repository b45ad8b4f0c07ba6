"""Plans that combine the ranks' data. Small arrays take few rounds; large ones move few bytes.

The order of the operands is fixed by the plan, never by which message came first, so a result
has the same bits on every rank and in every run.
"""

import math
from collections.abc import Sequence

from tensorwire._comm.collectives.arithmetic import Arithmetic
from tensorwire._comm.collectives.parts import Cut
from tensorwire._comm.collectives.steps import (
    NOTHING,
    SMALL_BYTES,
    WAIT,
    Layout,
    Phase,
    Span,
    Step,
    after,
    before,
    binomial_tree,
    cached_plan,
    combine,
    consecutive,
    copy,
    even_counts,
    paced,
    piece_bytes,
    piecewise,
    recv,
    send,
)
from tensorwire._core import READ, SCRATCH, WRITTEN, Plan


@cached_plan
def all_reduce(rank: int, size: int, layout: Layout, op: str) -> Plan:
    dtype, shape, itemsize = layout
    arithmetic, count = Arithmetic(op, dtype, size), math.prod(shape)
    if count * itemsize <= SMALL_BYTES:
        phases = [(1, _recursive_doubling(rank, size, Span(0, 0, count * itemsize), arithmetic))]
    else:
        phases = []
        parts = consecutive(0, even_counts(count, size), itemsize)
        for repeats, pieces in piecewise(parts, piece_bytes(size - 1 or 1, itemsize)):
            mine = pieces[rank]
            steps = _reduce_own_piece(rank, pieces, mine, arithmetic)
            steps += [send(peer, mine) for peer in after(rank, size) if mine.nbytes]
            steps += [recv(p, pieces[p]) for p in before(rank, size) if pieces[p].nbytes]
            phases.append((repeats, steps))
    return _plan(f"all_reduce(op={op}) of {dtype}[{count}]", WRITTEN, phases, arithmetic)


@cached_plan
def reduce(rank: int, size: int, root: int, layout: Layout, op: str) -> Plan:
    dtype, shape, itemsize = layout
    arithmetic, count = Arithmetic(op, dtype, size), math.prod(shape)
    if count * itemsize <= SMALL_BYTES:
        phases = [(1, _up_the_tree(rank, size, root, Span(0, 0, count * itemsize), arithmetic))]
    else:
        phases = []
        # The root receives every result, so it takes no part of its own unless it has to.
        counts = list(even_counts(count, size - 1)) if size > 2 else [0] * (size - 1)
        counts.insert(root, count - sum(counts))
        piece = piece_bytes(size - 1 or 1, itemsize)
        for repeats, pieces in piecewise(consecutive(0, counts, itemsize), piece):
            if rank == root:
                steps = _reduce_own_piece(rank, pieces, pieces[rank], arithmetic)
                steps += [recv(p, pieces[p]) for p in after(rank, size) if pieces[p].nbytes]
            else:
                # Beyond the slots of the terms, which fill again while this one is being sent.
                result = Span(SCRATCH, size * piece, pieces[rank].nbytes)
                steps = _reduce_own_piece(rank, pieces, result, arithmetic)
                steps += [send(root, result)] if result.nbytes else []
            phases.append((repeats, steps))
    call = f"reduce(root={root}, op={op}) of {dtype}[{count}]"
    return _plan(call, WRITTEN if rank == root else READ, phases, arithmetic)


@cached_plan
def reduce_scatter(rank: int, size: int, layout: Layout, given: Cut, op: str) -> Plan:
    """Buffer 0 is the output."""
    dtype, shape, itemsize = layout
    arithmetic = Arithmetic(op, dtype, size)
    given.check_part(rank, dtype, math.prod(shape))
    spans = [*given.spans(1), Span(0, 0, given.counts[rank] * itemsize)]
    phases = [
        (repeats, _reduce_own_piece(rank, pieces[:-1], pieces[-1], arithmetic))
        for repeats, pieces in piecewise(spans, piece_bytes(size - 1 or 1, itemsize))
    ]
    call = f"reduce_scatter(op={op}) of {given}"
    return _plan(call, WRITTEN + given.roles(READ), phases, arithmetic, (spans[rank], spans[-1]))


@cached_plan
def scan(rank: int, size: int, layout: Layout, op: str, exclusive: bool) -> Plan:
    """In an exclusive scan, rank 0's buffer 1 holds `identity_count` copies of the identity."""
    dtype, shape, itemsize = layout
    arithmetic, count = Arithmetic(op, dtype, size), math.prod(shape)
    whole = Span(0, 0, count * itemsize)
    if whole.nbytes <= SMALL_BYTES:
        phases = [(1, _doubling_scan(rank, size, whole, arithmetic, exclusive))]
    else:
        phases = [
            (repeats, _chain_scan(rank, size, piece, arithmetic, exclusive))
            for repeats, (piece,) in piecewise([whole], piece_bytes(2, itemsize))
        ]
        phases = paced(phases, range(rank)[-1:], range(rank + 1, size)[:1])
    roles = WRITTEN
    if exclusive and rank == 0:
        roles += READ
        for repeats, (piece,) in piecewise([whole], identity_count(layout) * itemsize):
            phases.append((repeats, [copy(piece, Span(1, 0, piece.nbytes))]))
    call = f"scan(op={op}, exclusive={exclusive}) of {dtype}[{count}]"
    return _plan(call, roles, phases, arithmetic)


def identity_count(layout: Layout) -> int:
    return max(1, min(math.prod(layout[1]), 4096))


def _plan(
    call: str,
    roles: str,
    phases: list[Phase],
    arithmetic: Arithmetic,
    in_place: tuple[Span, Span] | None = None,
) -> Plan:
    spans = (span for _, steps in phases for step in steps for span in step[2:])
    scratch_bytes = max((s.offset + s.nbytes for s in spans if s.buffer == SCRATCH), default=0)
    return Plan(call, roles, phases, scratch_bytes, arithmetic.dtype, arithmetic.op, in_place)


def _slots(count: int, nbytes: int) -> list[Span]:
    return [Span(SCRATCH, slot * nbytes, nbytes) for slot in range(count)]


def _reduce_own_piece(
    rank: int, pieces: Sequence[Span], out: Span, arithmetic: Arithmetic
) -> list[Step]:
    """Send each rank its piece, and combine this rank's piece from all, in rank order, in `out`."""
    size, mine = len(pieces), pieces[rank]
    # Empty pieces travel too, which keeps a rank that only gives from running ahead of the rest.
    sends = [send(p, pieces[p] if pieces[p].nbytes else NOTHING) for p in after(rank, size)]
    if not mine.nbytes:
        return [*sends, *(recv(peer, NOTHING) for peer in before(rank, size)), WAIT]
    terms = _slots(size, mine.nbytes)
    steps = [recv(peer, terms[peer]) for peer in before(rank, size)] + sends + [WAIT]
    for peer in after(rank, size):
        steps += arithmetic.prepare(terms[peer])
    terms[rank], own_steps = arithmetic.prepare_aside(mine, terms[rank])
    steps += own_steps
    # `out` may be the same memory as `mine`, so only the last step writes to it.
    total, running = terms[0], terms[1 if rank == 0 and size > 1 else 0]
    for peer in range(1, size):
        target = out if peer == size - 1 else running
        steps.append(combine(target, total, terms[peer]))
        total = target
    if total != out:
        steps.append(copy(out, total))
    return steps + arithmetic.finish(out, size)


def _recursive_doubling(rank: int, size: int, x: Span, arithmetic: Arithmetic) -> list[Step]:
    """Pairs swap and combine everything, at twice the distance in each round.

    That needs a power of two. Each rank beyond the largest one has a partner stand in for it.
    """
    (theirs,) = _slots(1, x.nbytes)
    core = 1 << (size.bit_length() - 1)
    steps = arithmetic.prepare(x)
    if rank >= core:
        return [*steps, send(rank - core, x), WAIT, recv(rank - core, x)]
    extra = rank + core
    if extra < size:
        steps += recv(extra, theirs), WAIT, combine(x, x, theirs)
    for level in range(core.bit_length() - 1):
        peer = rank ^ (1 << level)
        left, right = (x, theirs) if rank < peer else (theirs, x)
        steps += send(peer, x), recv(peer, theirs), WAIT, combine(x, left, right)
    steps += arithmetic.finish(x, size)
    return [*steps, send(extra, x)] if extra < size else steps


def _up_the_tree(rank: int, size: int, root: int, x: Span, arithmetic: Arithmetic) -> list[Step]:
    parent, children = binomial_tree(rank, size, root)
    spare, theirs = _slots(2, x.nbytes)
    running = x if parent is None else spare
    total, steps = arithmetic.prepare_aside(x, spare)
    for child in reversed(children):
        steps += recv(child, theirs), WAIT, combine(running, total, theirs)
        total = running
    return steps + (arithmetic.finish(x, size) if parent is None else [send(parent, total)])


def _doubling_scan(
    rank: int, size: int, x: Span, arithmetic: Arithmetic, exclusive: bool
) -> list[Step]:
    """After round k, `covered` combines this rank's data with that of the 2**k - 1 before it."""
    theirs, spare = _slots(2, x.nbytes)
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
    theirs, spare = _slots(2, piece.nbytes)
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
