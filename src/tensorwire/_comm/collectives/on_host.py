"""Steps among the ranks of one host, which read each other's posts in place.

A row has one span for each of those ranks: the one that it combines, or that it has for the others.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from tensorwire._comm.collectives.arithmetic import Arithmetic
from tensorwire._comm.collectives.placement import Placement, following
from tensorwire._comm.collectives.steps import (
    NOTHING,
    POST_BYTES,
    WAIT_NEAR,
    WORKING_BYTES,
    Scratch,
    Span,
    Step,
    borrow,
    lend,
    recv,
    send,
)

Row = Sequence[Span]
_PAGE = 4096


def piece_for_each(place: Placement) -> int:
    """A rank posts one such piece for each neighbour before it waits."""
    others = max(1, len(place.near) - 1)
    budget = WORKING_BYTES if len(place.near) <= 8 else WORKING_BYTES // 2  # As the area.
    each = budget // others // _PAGE * _PAGE
    return min(POST_BYTES, max(_PAGE, each))


def rows_of(shares: Sequence[Sequence[Span]]) -> list[Row]:
    return list(zip_longest(*shares, fillvalue=NOTHING))


def only_from(ranks: Sequence[int], owner: int, span: Span) -> Row:
    return [span if rank == owner else NOTHING for rank in ranks]


def reduce_rows(
    place: Placement,
    rows: Sequence[Row],
    outs: Sequence[Span],
    arithmetic: Arithmetic,
    scratch: Scratch,
    paces: bool = False,
) -> list[Step]:
    """Combine this rank's span of each row, from all in rank order, in the same place of `outs`.

    With `paces`, a rank that only gives hears back, which keeps it from running ahead.
    """
    near, own = place.near, place.near.index(place.rank)
    others = following(range(len(near)), own)
    receive = recv if arithmetic.halvings else borrow
    rows = [[*row, out] for row, out in zip_longest(rows, outs, fillvalue=NOTHING)]
    steps: list[Step] = []
    for batch in _batches(rows, piece_for_each(place)):
        space, sums = scratch.rest(), []
        for *row, out in batch:
            mine = row[own]
            for other in others:
                if row[other].nbytes:
                    steps.append(lend(near[other], row[other]))
                elif paces and mine.nbytes:
                    steps.append(send(near[other], NOTHING))
            if mine.nbytes:
                terms = [space.take(mine.nbytes) for _ in near]
                steps += [receive(near[other], terms[other]) for other in reversed(others)]
                sums += arithmetic.combine_raw(terms, own, mine, out, space)
            elif paces:
                steps += [recv(near[other], NOTHING) for other in others if row[other].nbytes]
        steps += [WAIT_NEAR, *sums]
    return steps


def share_rows(place: Placement, rows: Sequence[Row]) -> list[Step]:
    """Each rank writes its span of each row once, for all the others. The last are not awaited."""
    near, own = place.near, place.near.index(place.rank)
    others = following(range(len(near)), own)
    steps: list[Step] = []
    for batch in _batches(rows, POST_BYTES):
        steps += [WAIT_NEAR] if steps else []
        for row in batch:
            steps += [lend(near[other], row[own]) for other in others if row[own].nbytes]
            steps += [recv(near[other], row[other]) for other in others[::-1] if row[other].nbytes]
    return steps


def _batches(rows: Sequence[Row], piece: int) -> Iterator[list[Row]]:
    """Cut long rows and join short ones, so that each rank has up to `piece` bytes in a batch."""
    batch: list[Row] = []
    filled = 0
    for row in rows:
        longest = max(span.nbytes for span in row)
        for offset in range(0, longest, piece):
            nbytes = min(piece, longest - offset)
            if filled + nbytes > piece:
                yield batch
                batch, filled = [], 0
            batch.append([span.part(offset, piece) for span in row])
            filled += nbytes
    if batch:
        yield batch
