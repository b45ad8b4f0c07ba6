"""Large arrays on several hosts: combine on each host, cross the fewest times, share on each host.

The stages work on different chunks at once, and each rank carries a share of its host's traffic.
"""

from collections.abc import Iterator, Sequence

from tensorwire._comm.collectives.arithmetic import Arithmetic, combine_in_order
from tensorwire._comm.collectives.on_host import reduce_rows, rows_of, share_rows
from tensorwire._comm.collectives.placement import Placement, following
from tensorwire._comm.collectives.steps import (
    NOTHING,
    WAIT,
    Phase,
    Scratch,
    Span,
    Stage,
    Step,
    combine,
    copy,
    paced,
    piecewise,
    pipelined,
    recv,
    send,
)

_MESSAGE_BYTES = 128 << 10  # The most that TCP sends without asking first.
_SMALLEST_MESSAGE = 16 << 10  # Rather than go below this, fewer ranks carry.
_CARRIED_BYTES = 2 << 20  # By one rank in a round, which bounds its scratch memory.
_HOST_BYTES = 16 << 20  # By one host in a round, which bounds the number of steps.
_GRAIN = 1024  # A multiple of every item size.
_LINE = 64  # So is this.
_MOST_ENDS = 4  # Rounds in which some part ends. Each costs phases with a step for every rank.

_Chunk = Sequence[Span]


def all_reduce(place: Placement, x: Span, itemsize: int, arithmetic: Arithmetic) -> list[Phase]:
    """Each lane is cut into a segment for each host, which combines it and sends it back."""
    hosts, own = len(place.ranks_on), place.near.index(place.rank)
    lanes = max(1, min(place.lanes, x.nbytes // (hosts * _SMALLEST_MESSAGE)))
    segment = _piece(place, hosts)
    others = following(range(hosts), place.host) if own < lanes else []
    peers = [ranks[own] for ranks in place.ranks_on if own < lanes]
    scratch = Scratch()
    slots = [scratch.take(segment) for _ in range(hosts + 1)]

    def row(chunk: _Chunk) -> list[Span]:
        return chunk[0].cut(lanes, itemsize) + [NOTHING] * (len(place.near) - lanes)

    def segments(chunk: _Chunk) -> list[Span]:
        return row(chunk)[own].cut(hosts, itemsize)

    def combine_here(chunk: _Chunk) -> list[Step]:
        return reduce_rows(place, [row(chunk)], [row(chunk)[own]], arithmetic, scratch)

    def swap_terms(chunk: _Chunk) -> list[Step]:
        parts = segments(chunk)
        nbytes = parts[place.host].nbytes
        steps = [recv(peers[host], slots[host].part(0, nbytes)) for host in others]
        return steps + [send(peers[host], parts[host]) for host in others]

    def combine_terms(chunk: _Chunk) -> list[Step]:
        mine = segments(chunk)[place.host]
        *terms, spare = (slot.part(0, mine.nbytes) for slot in slots)
        terms[place.host] = mine
        steps = combine_in_order(terms, place.host, mine, spare)
        return steps + arithmetic.finish(mine, place.size) if others else []

    def swap_results(chunk: _Chunk) -> list[Step]:
        parts = segments(chunk)
        steps = [recv(peers[host], parts[host]) for host in others]
        return steps + [send(peers[host], parts[place.host]) for host in others]

    def share_here(chunk: _Chunk) -> list[Step]:
        return share_rows(place, [row(chunk)])

    return pipelined(
        piecewise([x], lanes * hosts * segment),
        [(1, swap_terms), (2, swap_results), (0, combine_here), (3, share_here)],
        [(1, combine_terms)],
    )


def reduce(
    place: Placement, root: int, x: Span, itemsize: int, arithmetic: Arithmetic
) -> list[Phase]:
    """The sums flow along a chain of hosts that ends at the root's."""
    chain = place.led_by(root)[::-1]
    link = next(link for link, ranks in enumerate(chain) if place.rank in ranks)
    lanes = max(1, min(place.lanes, x.nbytes // _SMALLEST_MESSAGE))
    lane, width = chain[link].index(place.rank), _piece(place, 1)
    feeders = [chain[link - 1][lane]] if lane < lanes and link > 0 else []
    fed = [chain[link + 1][lane]] if lane < lanes and link + 1 < len(chain) else []
    scratch = Scratch()
    slots = [scratch.take(width) for _ in range(3)]
    phases = []
    for repeats, (chunk,) in piecewise([x], lanes * width):
        piece_of = dict(zip(chain[link], chunk.cut(lanes, itemsize), strict=False))
        mine = piece_of.get(place.rank, NOTHING)
        theirs, ours, total = (slot.part(0, mine.nbytes) for slot in slots)
        total = mine if place.rank == root else total
        row = [piece_of.get(rank, NOTHING) for rank in place.near]
        steps = [recv(peer, theirs) for peer in feeders]
        steps += [*reduce_rows(place, [row], [ours], arithmetic, scratch, paces=True), WAIT]
        steps.append(combine(total, theirs, ours) if feeders else copy(total, ours))
        steps += [send(peer, total) for peer in fed] or arithmetic.finish(total, place.size)
        if place.rank == root:
            steps += [recv(peer, piece) for peer, piece in piece_of.items() if peer != root]
        elif lane < lanes and not fed:
            steps.append(send(root, total))
        phases.append((repeats, steps))
    return paced(phases, feeders, fed, 4)


def reduce_scatter(place: Placement, spans: Sequence[Span], arithmetic: Arithmetic) -> list[Phase]:
    """`spans` are the ranks' parts and then the output. Each host sends a part's owner one sum."""
    carried, carriers = place.carried(), place.carriers()
    ours, piece = carried[place.near.index(place.rank)], _piece_of_a_part(place)
    has_sums = len(place.near) > 1 or arithmetic.halvings > 0
    scratch = Scratch()
    slots = [scratch.take(piece) for _ in range(len(carriers) + 1)]
    # One set is being sent while the next is made.
    made, sent = ([scratch.take(piece * has_sums) for _ in ours] for _ in range(2))

    def sums(kept: list[Span], chunk: _Chunk) -> list[Span]:
        pairs = zip(kept, ours, strict=True)
        return [
            slot.part(0, chunk[rank].nbytes) if has_sums else chunk[rank] for slot, rank in pairs
        ]

    def combine_here(chunk: _Chunk) -> list[Step]:
        rows = rows_of([[chunk[rank] for rank in ranks] for ranks in carried])
        outs = sums(made, chunk)
        return reduce_rows(place, rows, outs, arithmetic, scratch, paces=True) if has_sums else []

    def set_aside(chunk: _Chunk) -> list[Step]:
        return [*map(copy, sums(sent, chunk), sums(made, chunk))] if has_sums else []

    # Empty sums travel too, which keeps a host that only gives from running ahead.
    def swap_sums(chunk: _Chunk) -> list[Step]:
        pairs = zip(carriers, slots, strict=False)
        steps = [recv(p, slot.part(0, chunk[-1].nbytes)) for p, slot in pairs if p != place.rank]
        return [*steps, *map(send, ours[1:], sums(sent, chunk)[1:])]

    def combine_sums(chunk: _Chunk) -> list[Step]:
        out = chunk[-1]
        *terms, spare = (slot.part(0, out.nbytes) for slot in slots)
        terms[place.host] = sums(sent, chunk)[0]
        return combine_in_order(terms, place.host, out, spare) + arithmetic.finish(out, place.size)

    return pipelined(
        _side_by_side(spans, piece),
        [(1, swap_sums), (0, combine_here)],
        [(1, combine_sums), (0, set_aside)],
    )


def all_gather(place: Placement, parts: Sequence[Span]) -> list[Phase]:
    """Each part goes to one rank on every other host, which posts it there."""
    carried, carriers = place.carried(), place.carriers()
    far = carried[place.near.index(place.rank)][1:]
    relays = _relays(place, parts)
    first_hops = (
        [carriers[relays[place.rank]]] if place.rank in relays else following(carriers, place.rank)
    )
    relayed = sorted(rank for rank in far if rank in relays)

    def cross(chunk: _Chunk) -> list[Step]:
        steps = [recv(r, chunk[r]) for r in far if relays.get(r, place.host) == place.host]
        return steps + [send(rank, chunk[place.rank]) for rank in first_hops]

    def relay(chunk: _Chunk) -> list[Step]:
        steps = []
        for rank in relayed:
            if relays[rank] != place.host:
                steps.append(recv(place.carrier(rank, relays[rank]), chunk[rank]))
                continue
            hosts = following(range(len(carriers)), place.host)
            steps += [
                send(place.carrier(rank, h), chunk[rank]) for h in hosts if h != place.hosts[rank]
            ]
        return steps

    def share(chunk: _Chunk) -> list[Step]:
        return share_rows(place, rows_of([[chunk[rank] for rank in ranks] for ranks in carried]))

    stages: list[Stage] = [(0, cross), (1, relay), (2 if relays else 1, share)]
    return pipelined(_side_by_side(parts, _piece_of_a_part(place)), stages, [])


def _relays(place: Placement, parts: Sequence[Span]) -> dict[int, int]:
    """For some ranks of the busiest hosts, another host that passes their part on to the rest."""
    hosts = range(len(place.ranks_on))
    left = [sorted(ranks, key=lambda rank: parts[rank].nbytes) for ranks in place.ranks_on]
    sent = [sum(parts[rank].nbytes for rank in ranks) * (len(hosts) - 1) for ranks in left]
    relays: dict[int, int] = {}
    while len(hosts) > 2:
        busiest, idlest = max(hosts, key=sent.__getitem__), min(hosts, key=sent.__getitem__)
        nbytes = parts[left[busiest][-1]].nbytes if left[busiest] else 0
        moved = nbytes * (len(hosts) - 2)
        if nbytes < _SMALLEST_MESSAGE or sent[idlest] + moved >= sent[busiest]:
            break
        relays[left[busiest].pop()] = idlest
        sent[busiest] -= moved
        sent[idlest] += moved
    return relays


def _side_by_side(parts: Sequence[Span], piece: int) -> Iterator[tuple[int, list[Span]]]:
    """As `piecewise`, but parts of many sizes get pieces in proportion, and so end together."""
    while len({part.nbytes // piece for part in parts}) > _MOST_ENDS:
        repeats = -(-max(part.nbytes for part in parts) // piece)
        parts = [part._replace(stride=part.nbytes // repeats // _LINE * _LINE) for part in parts]
        yield repeats, [part.part(0, part.stride) for part in parts]
        parts = [part.part(repeats * part.stride, part.nbytes) for part in parts]
    yield from piecewise(parts, piece)


def _piece_of_a_part(place: Placement) -> int:
    return _piece(place, max(len(place.ranks_on), -(-place.size // place.lanes)))


def _piece(place: Placement, count: int) -> int:
    """The size of a message when a rank carries `count` of them in a round."""
    carried = min(_CARRIED_BYTES, _HOST_BYTES // max(map(len, place.ranks_on)))
    return min(_MESSAGE_BYTES, max(_GRAIN, carried // count // _GRAIN * _GRAIN))
