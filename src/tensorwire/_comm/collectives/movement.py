"""Plans that move data unchanged. Buffer 0 is always the caller's own value, if it has one.

Gathers, scatters and all-to-alls send each part straight to its owner. That is one round, and
each byte travels once.
"""

import math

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
    consecutive,
    copy,
    even_counts,
    paced,
    piece_bytes,
    piecewise,
    recv,
    recv_value,
    send,
    send_value,
)
from tensorwire._core import NEW, READ, WRITTEN, Plan


@cached_plan
def barrier(rank: int, size: int) -> Plan:
    """Dissemination: after round k a rank has heard, at some remove, from 2**k others."""
    steps: list[Step] = []
    for level in range((size - 1).bit_length()):
        hop = 1 << level
        steps += send((rank + hop) % size, NOTHING), recv((rank - hop) % size, NOTHING), WAIT
    return Plan("barrier()", "", [(1, steps)])


@cached_plan
def broadcast(rank: int, size: int, root: int, into: bool) -> Plan:
    """Whole values down a binomial tree, since only the root knows their size."""
    parent, children = binomial_tree(rank, size, root)
    steps = [] if parent is None else [recv_value(parent, 0), WAIT]
    steps += [send_value(child, 0) for child in children]
    call = f"broadcast_into(root={root}) of a tree" if into else f"broadcast(root={root})"
    return Plan(call, READ if parent is None else WRITTEN if into else NEW, [(1, steps)])


@cached_plan
def broadcast_array(rank: int, size: int, root: int, layout: Layout) -> Plan:
    dtype, shape, itemsize = layout
    count = math.prod(shape)
    whole = Span(0, 0, count * itemsize)
    if size <= 2 or whole.nbytes <= SMALL_BYTES * size:
        parent, children = binomial_tree(rank, size, root)
        steps = [] if parent is None else [recv(parent, whole), WAIT]
        phases = [(1, steps + [send(child, whole) for child in children])]
    else:
        phases = _deal_and_swap(rank, size, root, count, itemsize)
    call = f"broadcast_into(root={root}) of {dtype}[{count}]"
    return Plan(call, READ if rank == root else WRITTEN, phases)


def never_finished(rank: int, size: int, call: str) -> Plan:
    return Plan(call, "", [(1, [recv((rank + 1) % size, NOTHING), WAIT])])


def _deal_and_swap(rank: int, size: int, root: int, count: int, itemsize: int) -> list[Phase]:
    """The root sends each byte once, to one of the others, which passes it on to the rest."""
    parts = consecutive(0, even_counts(count, size - 1), itemsize)
    phases = []
    for repeats, pieces in piecewise(parts, piece_bytes(1, itemsize)):
        piece_of = dict(zip(after(root, size), pieces, strict=True))
        if rank == root:
            steps = [send(peer, piece) for peer, piece in piece_of.items() if piece.nbytes]
            steps.append(WAIT)
        else:
            mine = piece_of[rank]
            steps = [recv(root, mine), WAIT] if mine.nbytes else [WAIT]
            steps += [send(p, mine) for p in after(rank, size) if p != root and mine.nbytes]
            sources = [p for p in before(rank, size) if p != root and piece_of[p].nbytes]
            steps += [recv(peer, piece_of[peer]) for peer in sources]
        phases.append((repeats, steps))
    return paced(phases, [], after(root, size)) if rank == root else paced(phases, [root], [])


# A rank sends its own value to itself, so that no result shares memory with an argument.


@cached_plan
def gather(rank: int, size: int, root: int) -> Plan:
    steps = [recv_value(peer, 1 + peer) for peer in range(size) if rank == root]
    roles = READ + NEW * len(steps)
    return Plan(f"gather(root={root})", roles, [(1, [*steps, send_value(root, 0)])])


@cached_plan
def all_gather(rank: int, size: int) -> Plan:
    steps = [recv_value(peer, 1 + peer) for peer in range(size)]
    steps += [send_value(peer, 0) for peer in (*after(rank, size), rank)]
    return Plan("all_gather()", READ + NEW * size, [(1, steps)])


@cached_plan
def scatter(rank: int, size: int, root: int) -> Plan:
    sends = [send_value(peer, 1 + peer) for peer in (*after(rank, size), rank) if rank == root]
    roles = NEW + READ * len(sends)
    return Plan(f"scatter(root={root})", roles, [(1, [recv_value(root, 0), *sends])])


@cached_plan
def all_to_all(rank: int, size: int) -> Plan:
    steps = [recv_value(peer, size + peer) for peer in range(size)]
    steps += [send_value(peer, peer) for peer in (*after(rank, size), rank)]
    return Plan("all_to_all()", READ * size + NEW * size, [(1, steps)])


# Below, an empty part is sent like any other: its receiver may be expecting more.


def _own(layout: Layout, rank: int, parts: Cut | None) -> Span:
    dtype, shape, itemsize = layout
    if parts is not None:
        parts.check_part(rank, dtype, math.prod(shape))
    return Span(0, 0, math.prod(shape) * itemsize)


@cached_plan
def gather_into(rank: int, size: int, root: int, layout: Layout, out: Cut | None) -> Plan:
    call, mine = f"gather_into(root={root}) of {layout[0]}", _own(layout, rank, out)
    if out is None:
        return Plan(call, READ, [(1, [send(root, mine)])])
    parts = out.spans(1)
    steps = [recv(peer, parts[peer]) for peer in after(rank, size)]
    steps.append(copy(parts[rank], mine))
    return Plan(call, READ + out.roles(WRITTEN), [(1, steps)], in_place=(mine, parts[rank]))


@cached_plan
def all_gather_into(rank: int, size: int, layout: Layout, out: Cut) -> Plan:
    mine, parts = _own(layout, rank, out), out.spans(1)
    steps = [copy(parts[rank], mine)]
    steps += [recv(peer, parts[peer]) for peer in before(rank, size)]
    steps += [send(peer, parts[rank]) for peer in after(rank, size)]
    call = f"all_gather_into() of {out}"
    return Plan(call, READ + out.roles(WRITTEN), [(1, steps)], in_place=(mine, parts[rank]))


@cached_plan
def scatter_into(rank: int, size: int, root: int, layout: Layout, given: Cut | None) -> Plan:
    call, mine = f"scatter_into(root={root}) of {layout[0]}", _own(layout, rank, given)
    if given is None:
        return Plan(call, WRITTEN, [(1, [recv(root, mine)])])
    parts = given.spans(1)
    steps = [send(peer, parts[peer]) for peer in after(rank, size)]
    steps.append(copy(mine, parts[rank]))
    return Plan(call, WRITTEN + given.roles(READ), [(1, steps)], in_place=(parts[rank], mine))


@cached_plan
def all_to_all_into(rank: int, size: int, given: Cut, out: Cut) -> Plan:
    out.check_part(rank, given.dtype, given.counts[rank])
    sources, targets = given.spans(0), out.spans(len(given.roles(READ)))
    steps = [recv(peer, targets[peer]) for peer in before(rank, size)]
    steps += [send(peer, sources[peer]) for peer in after(rank, size)]
    steps.append(copy(targets[rank], sources[rank]))
    call = f"all_to_all_into() of {given.dtype}"
    roles = given.roles(READ) + out.roles(WRITTEN)
    return Plan(call, roles, [(1, steps)], in_place=(sources[rank], targets[rank]))
