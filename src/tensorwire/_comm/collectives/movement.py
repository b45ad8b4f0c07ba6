"""Plans that move data unchanged. Buffer 0 is always the caller's own value, if it has one.

Gathers, scatters and all-to-alls send each part straight to its owner. That is one round, and
each byte travels once. An all-gather's parts cross to each host once.
"""

import math

from tensorwire._comm.collectives import between_hosts
from tensorwire._comm.collectives.on_host import piece_for_each
from tensorwire._comm.collectives.parts import Cut
from tensorwire._comm.collectives.placement import Placement, following
from tensorwire._comm.collectives.steps import (
    MOST_IN_ONE_ROUND,
    NOTHING,
    POST_BYTES,
    WAIT,
    Layout,
    Span,
    Step,
    cached_plan,
    copy,
    lend,
    piecewise,
    plan_of,
    recv,
    recv_value,
    send,
    send_value,
)
from tensorwire._core import NEW, READ, WRITTEN, Plan

_WHOLE = 1 << 62  # As a piece's size.


def _others(place: Placement) -> list[int]:
    return following(range(place.size), place.rank)


@cached_plan
def barrier(place: Placement, call: str = "barrier()") -> Plan:
    return plan_of(place, call, "", [(1, meeting(place))])


def meeting(place: Placement) -> list[Step]:
    """Among the hosts' leaders, after round k each has heard at some remove from 2**k others."""
    hear = [recv(peer, NOTHING) for peer in place.neighbours]
    tell = [send(peer, NOTHING) for peer in place.neighbours]
    if place.is_one_host and place.size <= MOST_IN_ONE_ROUND:
        steps = tell + hear
    elif place.rank != place.near[0]:
        steps = [send(place.near[0], NOTHING), recv(place.near[0], NOTHING)]
    else:
        leaders = following([ranks[0] for ranks in place.ranks_on], place.rank)
        steps = [*hear, WAIT]
        for level in range(len(leaders).bit_length()):
            hop = 1 << level
            steps += send(leaders[hop - 1], NOTHING), recv(leaders[-hop], NOTHING), WAIT
        steps += tell
    return steps


def never_finished(rank: int, size: int, call: str) -> Plan:
    return Plan(call, "", [(1, [recv((rank + 1) % size, NOTHING), WAIT])])


# A rank sends its own value to itself, so that no result shares memory with an argument.


@cached_plan
def gather(place: Placement, root: int) -> Plan:
    steps = [recv_value(peer, 1 + peer) for peer in range(place.size) if place.rank == root]
    roles = READ + NEW * len(steps)
    return plan_of(place, f"gather(root={root})", roles, [(1, [*steps, send_value(root, 0)])])


@cached_plan
def all_gather(place: Placement) -> Plan:
    first, second = all_gather_rounds(place, 0)
    return plan_of(place, "all_gather()", READ + NEW * place.size, [(1, [*first, WAIT, *second])])


def all_gather_rounds(place: Placement, own: int) -> tuple[list[Step], list[Step]]:
    """The ranks' values follow buffer `own`. The second round passes on those of other hosts."""
    carried = dict(zip(place.near, place.carried(), strict=True))
    from_afar, new, near = carried[place.rank][1:], own + 1, place.neighbours
    first = [recv_value(peer, new + peer) for peer in (*place.near, *from_afar)]
    first += [send_value(peer, own) for peer in (*near, *place.carriers())]
    second = [recv_value(peer, new + far) for peer in near for far in carried[peer][1:]]
    return first, second + [send_value(peer, new + far) for far in from_afar for peer in near]


@cached_plan
def scatter(place: Placement, root: int) -> Plan:
    sends = [send_value(peer, 1 + peer) for peer in (*_others(place), root) if place.rank == root]
    roles = NEW + READ * len(sends)
    return plan_of(place, f"scatter(root={root})", roles, [(1, [recv_value(root, 0), *sends])])


@cached_plan
def all_to_all(place: Placement) -> Plan:
    steps = [recv_value(peer, place.size + peer) for peer in range(place.size)]
    steps += [send_value(peer, peer) for peer in (*_others(place), place.rank)]
    return plan_of(place, "all_to_all()", READ * place.size + NEW * place.size, [(1, steps)])


# Below, an empty part is sent like any other: its receiver may be expecting more.


def _own(layout: Layout, rank: int, parts: Cut | None) -> Span:
    dtype, shape, itemsize = layout
    if parts is not None:
        parts.check_part(rank, dtype, math.prod(shape))
    return Span(0, 0, math.prod(shape) * itemsize)


@cached_plan
def gather_into(place: Placement, root: int, layout: Layout, out: Cut | None) -> Plan:
    call, mine = f"gather_into(root={root}) of {layout[0]}", _own(layout, place.rank, out)
    if out is None:
        return plan_of(place, call, READ, [(1, [lend(root, mine)])])
    parts = out.spans(1)
    steps = [recv(peer, parts[peer]) for peer in _others(place)]
    steps.append(copy(parts[root], mine))
    return plan_of(place, call, READ + out.roles(WRITTEN), [(1, steps)], (mine, parts[root]))


@cached_plan
def all_gather_into(place: Placement, layout: Layout, out: Cut) -> Plan:
    rank, mine, parts = place.rank, _own(layout, place.rank, out), out.spans(1)

    def swap(spans: list[Span], own: Span) -> list[Step]:
        steps = [recv(peer, spans[peer]) for peer in _others(place)[::-1]]
        return [*steps, *(lend(peer, own) for peer in _others(place)), copy(spans[rank], own), WAIT]

    if not any(out.counts) or (place.size == 2 and not place.is_one_host):
        phases = [(1, swap(parts, mine))]
    elif place.is_one_host:
        cut = piecewise([*parts, mine], POST_BYTES)
        phases = [(repeats, swap(pieces, own)) for repeats, (*pieces, own) in cut]
    else:
        phases = [(1, [copy(parts[rank], mine)]), *between_hosts.all_gather(place, parts)]
    call = f"all_gather_into() of {out}"
    return plan_of(place, call, READ + out.roles(WRITTEN), phases, (mine, parts[rank]))


@cached_plan
def scatter_into(place: Placement, root: int, layout: Layout, given: Cut | None) -> Plan:
    call, mine = f"scatter_into(root={root}) of {layout[0]}", _own(layout, place.rank, given)
    if given is None:
        return plan_of(place, call, WRITTEN, [(1, [recv(root, mine)])])
    parts = given.spans(1)
    steps = [lend(peer, parts[peer]) for peer in _others(place)]
    steps.append(copy(mine, parts[root]))
    return plan_of(place, call, WRITTEN + given.roles(READ), [(1, steps)], (parts[root], mine))


@cached_plan
def all_to_all_into(place: Placement, given: Cut, out: Cut) -> Plan:
    rank, size = place.rank, place.size
    out.check_part(rank, given.dtype, given.counts[rank])
    sources, targets = given.spans(0), out.spans(len(given.roles(READ)))
    phases = []
    piece = piece_for_each(place) if place.is_one_host else _WHOLE
    # The sizes are no part of the call, so each part ends with a short piece, if need be an empty
    # one. A receiver that expects another size is then sure to notice.
    spans, done = sources + targets, 0
    ends = {span.nbytes // piece + past for span in spans for past in (0, 1)}
    for end in sorted(ends - {0}):
        pieces = [span._replace(stride=piece).part(done * piece, piece) for span in spans]
        goes_on = [done <= span.nbytes // piece for span in spans]
        steps = [recv(p, pieces[size + p]) for p in _others(place)[::-1] if goes_on[size + p]]
        steps += [lend(peer, pieces[peer]) for peer in _others(place) if goes_on[peer]]
        phases.append((end - done, [*steps, copy(pieces[size + rank], pieces[rank]), WAIT]))
        done = end
    call = f"all_to_all_into() of {given.dtype}"
    roles = given.roles(READ) + out.roles(WRITTEN)
    return plan_of(place, call, roles, phases, (sources[rank], targets[rank]))
