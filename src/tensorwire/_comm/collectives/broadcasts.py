"""Plans for broadcasts. The data crosses to each host once, and is written once on each.

A small one goes down a binomial tree of hosts. A large one flows in pieces along a chain of them,
so that no host sends it more than once.
"""

import math
from collections.abc import Callable

from tensorwire._comm.collectives.on_host import only_from, share_rows
from tensorwire._comm.collectives.placement import Placement
from tensorwire._comm.collectives.steps import (
    POST_BYTES,
    SMALL_BYTES,
    WAIT,
    Layout,
    Phase,
    Span,
    Step,
    binomial_tree,
    cached_plan,
    lend,
    paced,
    piecewise,
    plan_of,
    recv,
    recv_head,
    recv_value,
    send_head,
    send_value,
)
from tensorwire._core import NEW, READ, WHOLE_PAYLOAD, WRITTEN, Plan

_LEAD_PIECES = 8  # Enough to cover a round trip between hosts.

_Move = Callable[[int], Step]


@cached_plan
def of_value(place: Placement, root: int, into: bool) -> Plan:
    """Only the root knows the size, so the value's head goes first."""
    if place.size <= 2:
        steps = [send_value(peer, 0) for peer in range(place.size) if peer != root]
        phases = [(1, steps if place.rank == root else [recv_value(root, 0)])]
    else:
        leader, steps = _down_the_tree(place, root, send_head, recv_head)
        if place.rank == leader:
            steps += map(send_head, place.neighbours)
        else:
            steps = [recv_head(leader), WAIT]
        width = _lanes(place) * POST_BYTES
        phases = [(1, steps), *_chain(place, root, [(WHOLE_PAYLOAD, Span(0, 0, width, width))])]
    call = f"broadcast_into(root={root}) of a tree" if into else f"broadcast(root={root})"
    return plan_of(place, call, READ if place.rank == root else WRITTEN if into else NEW, phases)


@cached_plan
def of_array(place: Placement, root: int, layout: Layout) -> Plan:
    dtype, shape, itemsize = layout
    count = math.prod(shape)
    whole = Span(0, 0, count * itemsize)
    if not count or place.size == 2:
        steps = [lend(peer, whole) for peer in range(place.size) if peer != root]
        phases = [(1, steps if place.rank == root else [recv(root, whole)])]
    elif whole.nbytes <= SMALL_BYTES * len(place.ranks_on):
        leader, steps = _down_the_tree(
            place, root, lambda peer: lend(peer, whole), lambda peer: recv(peer, whole)
        )
        phases = [(1, steps + share_rows(place, [only_from(place.near, leader, whole)]))]
    else:
        cut = piecewise([whole], _lanes(place) * POST_BYTES)
        phases = _chain(place, root, [(repeats, chunk) for repeats, (chunk,) in cut])
    call = f"broadcast_into(root={root}) of {dtype}[{count}]"
    return plan_of(place, call, READ if place.rank == root else WRITTEN, phases)


def _lanes(place: Placement) -> int:
    return 1 if place.is_one_host else min(place.lanes, 8)


def _down_the_tree(place: Placement, root: int, give: _Move, get: _Move) -> tuple[int, list[Step]]:
    """This host's leader, and this rank's steps if it is the leader."""
    leaders = [ranks[0] for ranks in place.led_by(root)]
    leader = next(rank for rank in leaders if place.hosts[rank] == place.host)
    if place.rank != leader:
        return leader, []
    parent, children = binomial_tree(leaders, leader)
    return leader, ([] if parent is None else [get(parent), WAIT]) + [*map(give, children)]


def _chain(place: Placement, root: int, chunks: list[tuple[int, Span]]) -> list[Phase]:
    """A chunk has a piece for each lane, which the lane's ranks pass from host to host."""
    chain, lanes = place.led_by(root), _lanes(place)
    link = next(link for link, ranks in enumerate(chain) if place.rank in ranks)
    lane = chain[link].index(place.rank)
    feeders = [chain[link - 1][lane]] if lane < lanes and link > 0 else []
    fed = [chain[link + 1][lane]] if lane < lanes and link + 1 < len(chain) else []
    phases = []
    for repeats, chunk in chunks:
        pieces = [chunk.part(number * POST_BYTES, POST_BYTES) for number in range(lanes)]
        onward = [lend(peer, pieces[lane]) for peer in fed]
        if place.rank == root:
            posts = [lend(peer, piece) for piece in pieces for peer in place.neighbours]
            steps = [*posts, *onward, WAIT]
        elif link == 0:
            steps = [*(recv(root, piece) for piece in pieces), WAIT, *onward]
        else:
            steps = [*(recv(peer, pieces[lane]) for peer in feeders), WAIT, *onward]
            steps += [lend(peer, pieces[lane]) for peer in place.neighbours if feeders]
            carried = zip(chain[link], pieces, strict=False)
            steps += [recv(peer, piece) for peer, piece in carried if peer != place.rank]
        phases.append((repeats, steps))
    return paced(phases, feeders, fed, _LEAD_PIECES)
