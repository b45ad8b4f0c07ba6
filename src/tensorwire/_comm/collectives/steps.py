"""The vocabulary that plans are written in, and the shapes that several algorithms share."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tensorwire._base.arguments import checked_integer
from tensorwire._core import SCRATCH, Action

# Up to here a message is buffered, so the number of rounds costs more than the bytes do.
SMALL_BYTES = 32 << 10
# What a rank works on at a time: little enough to be in its cache when it is used again.
WORKING_BYTES = 256 << 10
# How many pieces a rank may be ahead of one that it feeds.
LEAD_PIECES = 2

Step = tuple[Any, ...]
Phase = tuple[int, list[Step]]
# What `_core.describe` says of an array: its dtype's name, shape and item size.
Layout = tuple[str, tuple[int, ...], int]

# A plan depends on its arguments alone and never changes, so communicators share them.
cached_plan = lru_cache(maxsize=512, typed=True)


class Span(NamedTuple):
    """Bytes of a buffer's data in C order. Each repeat of a phase moves it on by `stride`."""

    buffer: int
    offset: int = 0
    nbytes: int = 0
    stride: int = 0


NOTHING = Span(SCRATCH)
WAIT: Step = (Action.WAIT, 0)


def send(peer: int, span: Span) -> Step:
    return Action.SEND, peer, span


def recv(peer: int, span: Span) -> Step:
    return Action.RECV, peer, span


def send_value(peer: int, buffer: int) -> Step:
    return Action.SEND_VALUE, peer, Span(buffer)


def recv_value(peer: int, buffer: int) -> Step:
    return Action.RECV_VALUE, peer, Span(buffer)


def copy(to: Span, source: Span) -> Step:
    return Action.COPY, 0, to, source


def combine(out: Span, left: Span, right: Span) -> Step:
    return Action.REDUCE, 0, out, left, right


def divide(span: Span, divisor: int) -> Step:
    return Action.DIVIDE, divisor, span


def checked_root(root: int, size: int) -> int:
    if type(root) is int and 0 <= root < size:
        return root
    return checked_integer("root", int(root) if isinstance(root, bool) else root, 0, size - 1)


def after(rank: int, size: int) -> list[int]:
    """The other ranks, from the next one on: this way no two ranks send first to the same peer."""
    return [(rank + distance) % size for distance in range(1, size)]


def before(rank: int, size: int) -> list[int]:
    """The other ranks, in the order in which those that follow `after` reach this one."""
    return after(rank, size)[::-1]


def binomial_tree(rank: int, size: int, root: int) -> tuple[int | None, list[int]]:
    """A rank's parent and its children, the one with the largest subtree first."""
    place = (rank - root) % size
    reach = place & -place or 1 << (size - 1).bit_length()
    distances = [reach >> shift for shift in range(1, reach.bit_length())]
    children = [(rank + distance) % size for distance in distances if place + distance < size]
    return (rank - reach) % size if place else None, children


def even_counts(total: int, parts: int) -> tuple[int, ...]:
    """Share out `total` as `np.array_split` does."""
    each, extra = divmod(total, parts)
    return (each + 1,) * extra + (each,) * (parts - extra)


def consecutive(buffer: int, counts: Sequence[int], itemsize: int) -> list[Span]:
    ends = accumulate((count * itemsize for count in counts), initial=0)
    return [Span(buffer, start, end - start) for start, end in pairwise(ends)]


def piece_bytes(sharers: int, itemsize: int) -> int:
    """The size of a piece when a rank works on `sharers` of them at a time."""
    return max(1, max(SMALL_BYTES, WORKING_BYTES // sharers) // itemsize) * itemsize


def piecewise(spans: Sequence[Span], piece: int) -> Iterator[tuple[int, list[Span]]]:
    """Walk through all of `spans` side by side, `piece` bytes of each at a time.

    Yields a number of repeats and each span's first piece in them, which is empty once that span
    has ended. How a span is cut does not depend on the others, so two ranks always cut it alike.
    """
    whole = {span.nbytes // piece for span in spans}
    begun = {-(-span.nbytes // piece) for span in spans}
    for first, last in pairwise(sorted({0} | whole | begun)):
        done = first * piece
        pieces = [
            Span(buffer, offset + min(done, nbytes), max(0, min(piece, nbytes - done)), piece)
            for buffer, offset, nbytes, _ in spans
        ]
        yield last - first, pieces


def paced(phases: list[Phase], feeders: Sequence[int], fed: Sequence[int]) -> list[Phase]:
    """Let pieces that flow one way run only `LEAD_PIECES` ahead of their receiver.

    A blocked rank takes in what it is offered, so one that waits for a slow rank would gather the
    whole array from a fast one. Each repeat must have a `WAIT`, and send no data to a feeder.
    """
    allow = [send(peer, NOTHING) for peer in feeders]
    ask = [recv(peer, NOTHING) for peer in fed]
    if sum(repeats for repeats, _ in phases) <= LEAD_PIECES:
        return phases
    body = [(repeats, allow + ask + steps) for repeats, steps in phases]
    return [(LEAD_PIECES, allow), *body, (LEAD_PIECES, ask)]
