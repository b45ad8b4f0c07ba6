"""The vocabulary that plans are written in, and the shapes that several algorithms share."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tensorwire._base.arguments import checked_integer
from tensorwire._comm.collectives.placement import Placement
from tensorwire._core import SCRATCH, Action, Plan

# Up to here a message is buffered, so the number of rounds costs more than the bytes do.
SMALL_BYTES = 32 << 10
# What a rank works on at a time: little enough to be in its cache when it is used again.
WORKING_BYTES = 512 << 10
# The largest post that every area takes.
POST_BYTES = 128 << 10
# Up to so many ranks on a host, each may as well hear from all the others at once.
MOST_IN_ONE_ROUND = 4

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

    def part(self, offset: int, most: int) -> "Span":
        """Empty if it has ended by then."""
        start = min(offset, self.nbytes)
        nbytes = min(most, self.nbytes - start)
        return Span(self.buffer, self.offset + start, nbytes, self.stride if nbytes else 0)

    def cut(self, parts: int, itemsize: int) -> list["Span"]:
        spans = consecutive(0, even_counts(self.nbytes // itemsize, parts), itemsize)
        return [self.part(span.offset, span.nbytes) for span in spans]


class Scratch:
    """Deals out a plan's scratch memory."""

    def __init__(self, start: int = 0) -> None:
        self._used = start

    def take(self, nbytes: int) -> Span:
        span = Span(SCRATCH, self._used, nbytes)
        self._used += -(-nbytes // 64) * 64
        return span

    def rest(self) -> "Scratch":
        """What is left, for a while: the next call deals out the same again."""
        return Scratch(self._used)


NOTHING = Span(SCRATCH)
WAIT: Step = (Action.WAIT, 0)
WAIT_NEAR: Step = (Action.WAIT_NEAR, 0)  # Transfers with other hosts go on.


def send(peer: int, span: Span) -> Step:
    return Action.SEND, peer, span


def lend(peer: int, span: Span) -> Step:
    """A send of data that will not change before the peer has read it, even after a `WAIT`."""
    return Action.LEND, peer, span


def borrow(peer: int, span: Span) -> Step:
    """A receive into scratch memory that one `copy` or `combine` reads, before the next wait."""
    return Action.BORROW, peer, span


def recv(peer: int, span: Span) -> Step:
    return Action.RECV, peer, span


def send_value(peer: int, buffer: int) -> Step:
    return Action.SEND_VALUE, peer, Span(buffer)


def recv_value(peer: int, buffer: int) -> Step:
    return Action.RECV_VALUE, peer, Span(buffer)


def send_head(peer: int) -> Step:
    """Buffer 0's description. If its payload is small that goes too, and the plan ends early."""
    return Action.SEND_HEAD, peer, Span(0)


def recv_head(peer: int) -> Step:
    return Action.RECV_HEAD, peer, Span(0)


def copy(to: Span, source: Span) -> Step:
    return Action.COPY, 0, to, source


def combine(out: Span, left: Span, right: Span) -> Step:
    return Action.REDUCE, 0, out, left, right


def divide(span: Span, divisor: int) -> Step:
    return Action.DIVIDE, divisor, span


def plan_of(
    place: Placement,
    call: str,
    roles: str,
    phases: list[Phase],
    in_place: tuple[Span, Span] | None = None,
    dtype: str = "",
    op: str = "",
    phase_dtypes: Sequence[str] = (),
    contents: str = "",
) -> Plan:
    spans = (span for _, steps in phases for step in steps for span in step[2:])
    scratch_bytes = max((s.offset + s.nbytes for s in spans if s.buffer == SCRATCH), default=0)
    near = frozenset(place.near)
    return Plan(
        call, roles, phases, scratch_bytes, dtype, op, in_place, near, phase_dtypes, contents
    )


def checked_root(root: int, size: int) -> int:
    if type(root) is int and 0 <= root < size:
        return root
    return checked_integer("root", int(root) if isinstance(root, bool) else root, 0, size - 1)


def binomial_tree(ranks: Sequence[int], rank: int) -> tuple[int | None, list[int]]:
    """A rank's parent, and its children with the largest subtree first. `ranks[0]` is the root."""
    place = ranks.index(rank)
    reach = place & -place or 1 << (len(ranks) - 1).bit_length()
    distances = [reach >> shift for shift in range(1, reach.bit_length())]
    children = [ranks[place + distance] for distance in distances if place + distance < len(ranks)]
    return ranks[place - reach] if place else None, children


def even_counts(total: int, parts: int) -> tuple[int, ...]:
    """Share out `total` as `np.array_split` does."""
    each, extra = divmod(total, parts)
    return (each + 1,) * extra + (each,) * (parts - extra)


def consecutive(buffer: int, counts: Sequence[int], itemsize: int) -> list[Span]:
    ends = accumulate((count * itemsize for count in counts), initial=0)
    return [Span(buffer, start, end - start) for start, end in pairwise(ends)]


def piecewise(spans: Sequence[Span], piece: int) -> Iterator[tuple[int, list[Span]]]:
    """Walk through all of `spans` side by side, `piece` bytes of each at a time.

    Yields a number of repeats and each span's first piece in them, which is empty once that span
    has ended. How a span is cut does not depend on the others, so two ranks always cut it alike.
    """
    whole = {span.nbytes // piece for span in spans}
    begun = {-(-span.nbytes // piece) for span in spans}
    for first, last in pairwise(sorted({0} | whole | begun)):
        done = first * piece
        yield last - first, [span._replace(stride=piece).part(done, piece) for span in spans]


# How many rounds it lags behind the first stage, and its steps for one chunk.
Stage = tuple[int, Callable[[Sequence[Span]], list[Step]]]


def pipelined(
    chunks: Iterable[tuple[int, list[Span]]], before: list[Stage], after: list[Stage]
) -> list[Phase]:
    """Rounds in which each stage works on its own chunk of `piecewise`, with a `WAIT` between."""
    runs = [*chunks]
    starts = [*accumulate((repeats for repeats, _ in runs), initial=0)]

    def steps_of(stages: list[Stage], number: int) -> Iterator[Step]:
        for lag, stage in stages:
            run = bisect_right(starts, number - lag) - 1
            if 0 <= run < len(runs):
                done = number - lag - starts[run]
                yield from stage([_moved_on(span, done) for span in runs[run][1]])

    changes = sorted({start + lag for start in starts for lag, _ in before + after})
    return [
        (end - first, [*steps_of(before, first), WAIT, *steps_of(after, first)])
        for first, end in pairwise(changes)
    ]


def _moved_on(span: Span, repeats: int) -> Span:
    return span._replace(offset=span.offset + repeats * span.stride) if span.nbytes else NOTHING


def paced(
    phases: list[Phase], feeders: Sequence[int], fed: Sequence[int], lead: int
) -> list[Phase]:
    """Let pieces that flow one way run only `lead` ahead of their receiver.

    A blocked rank takes in what it is offered, so one that waits for a slow rank would gather the
    whole array from a fast one. Each repeat must have a `WAIT`, and send no data to a feeder.
    """
    allow = [send(peer, NOTHING) for peer in feeders]
    ask = [recv(peer, NOTHING) for peer in fed]
    if sum(repeats for repeats, _ in phases) <= lead:
        return phases
    body = [(repeats, allow + ask + steps) for repeats, steps in phases]
    return [(lead, allow), *body, (lead, ask)]
