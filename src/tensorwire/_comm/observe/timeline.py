"""All ranks' recordings as one file in the Trace Event Format, which Perfetto opens.

The ranks share a host, and so a clock. Each operation is a slice, and an arrow joins each send to
the receive that took it.
"""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from tensorwire._comm.observe.recording import Recorded
from tensorwire._comm.observe.report import group_name
from tensorwire._core import ADMISSION_CONTEXT, Event, Kind, Outcome

_SHORTEST_NS = 10  # An arrow's end must lie strictly inside its slice.

_Entry = dict[str, Any]
_Place = tuple[int, int]  # Which recording, and which of its events.
_Arrows = dict[_Place, int]


def write(recordings: Sequence[Recorded], out: TextIO) -> None:
    out.write('{"displayTimeUnit": "ns", "traceEvents": [')
    encode = json.JSONEncoder(separators=(",", ":")).encode
    for count, entry in enumerate(_entries(recordings)):
        out.write(f"{',' * (count > 0)}\n{encode(entry)}")
    out.write("\n]}\n")


def _entries(recordings: Sequence[Recorded]) -> Iterator[_Entry]:
    for recorded in recordings:
        recorded.events.sort(key=lambda event: event.start_ns)
    arrows = _pair(recordings)
    origin = min((event.start_ns for one in recordings for event in one.events), default=0)
    # Viewers take a thread id as unique in the host, and a process's own as its main thread's.
    tids = itertools.count(max((one.pid for one in recordings), default=0) + 1)
    for pid, rank in {one.pid: one.launched_as for one in recordings}.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {rank}"}}
    for which, recorded in enumerate(recordings):
        tracks: dict[tuple[bool, int], dict[str, int]] = {}
        for index, lane in _lanes(recorded.events):
            event = recorded.events[index]
            if lane not in tracks:
                tracks[lane] = {"pid": recorded.pid, "tid": next(tids)}
                name = f"{recorded.name}, rank {recorded.rank}{', inside collectives' * lane[0]}"
                yield {"ph": "M", "name": "thread_name", **tracks[lane], "args": {"name": name}}
            yield _slice(event, origin) | tracks[lane]
            if (which, index) in arrows:
                for entry in _arrow_end(event, arrows[which, index], origin):
                    yield entry | tracks[lane]


def _pair(recordings: Sequence[Recorded]) -> _Arrows:
    """Between two ranks on one tag, the nth receive to start took the nth send to start."""
    routes: dict[object, tuple[list[_Place], list[_Place]]] = defaultdict(lambda: ([], []))
    for which, recorded in enumerate(recordings):
        for index, event in enumerate(recorded.events):
            if event.kind == Kind.COLLECTIVE or event.outcome != Outcome.DONE:
                continue
            receives = event.kind == Kind.RECEIVE
            context, of_collective, peer, tag = event.route
            ends = (peer, recorded.rank) if receives else (recorded.rank, peer)
            routes[recorded.job, ends, context, of_collective, tag][receives].append((which, index))
    arrows: _Arrows = {}
    for sends, taken in routes.values():
        for send, receive in zip(sends, taken, strict=False):
            arrows[send] = arrows[receive] = len(arrows) // 2 + 1
            # A buffered send reads the clock once, afterwards, when it may have been received.
            events = recordings[send[0]].events
            latest = recordings[receive[0]].events[receive[1]].end_ns - _SHORTEST_NS
            if events[send[1]].start_ns > latest:
                events[send[1]] = events[send[1]]._replace(start_ns=latest)
    return arrows


def _end_ns(event: Event) -> int:
    return max(event.end_ns, event.start_ns + _SHORTEST_NS)


def _lanes(events: Sequence[Event]) -> Iterator[tuple[int, tuple[bool, int]]]:
    """Give each event the first lane that is free: slices on one track may not overlap."""
    busy: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
    free: dict[bool, list[int]] = {False: [], True: []}
    for index in sorted(range(len(events)), key=lambda index: events[index].start_ns):
        event = events[index]
        inner = event.route.of_collective
        while busy[inner] and busy[inner][0][0] < event.start_ns:
            heapq.heappush(free[inner], heapq.heappop(busy[inner])[1])
        lane = heapq.heappop(free[inner]) if free[inner] else len(busy[inner])
        heapq.heappush(busy[inner], (_end_ns(event), lane))
        yield index, (inner, lane)


def _slice(event: Event, origin: int) -> _Entry:
    route = event.route
    details: _Entry = {"outcome": event.outcome.name.lower()}
    if event.kind == Kind.COLLECTIVE:
        name = event.call
    elif route.context == ADMISSION_CONTEXT:
        name = "admission"
    else:
        peer = "any" if route.peer is None else route.peer
        name = f"send to {peer}" if event.kind == Kind.SEND else f"recv from {peer}"
        details |= {"peer": peer, "bytes": event.nbytes}
        if not route.of_collective:
            details["tag"] = "any" if route.tag is None else route.tag
    if group := group_name(route.context):
        details["group"] = group
    return {
        "ph": "X",
        "name": name,
        "cat": event.kind.name.lower(),
        "ts": (event.start_ns - origin) / 1000,
        "dur": (_end_ns(event) - event.start_ns) / 1000,
        "args": details,
    }


def _arrow_end(event: Event, number: int, origin: int) -> Iterator[_Entry]:
    entry = {"name": "message", "cat": "message", "id": number}
    if event.kind == Kind.SEND:
        yield entry | {"ph": "s", "ts": (event.start_ns + 2 - origin) / 1000}
        return
    # Perfetto points an arrow at whichever slice began later, and a receive often begins first.
    arrival = _end_ns(event) - 6 - origin
    yield {"ph": "X", "name": "arrived", "cat": "arrival", "ts": arrival / 1000, "dur": 0.004}
    yield entry | {"ph": "f", "bp": "e", "ts": (arrival + 2) / 1000}
