"""What one rank is doing at this moment, as plain data. Ranks are those of the whole job."""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypedDict

from tensorwire import _core
from tensorwire._base import sha256
from tensorwire._comm.callbacks import callback_threads
from tensorwire._comm.completion import Watcher
from tensorwire._comm.observe.foreign_waits import Blocked, blocked_threads
from tensorwire._comm.observe.numbering import Numbering
from tensorwire._core import ADMISSION_CONTEXT, Endpoint, Pending, Unmatched

FORMAT = 3
"""Raise it when a report changes shape: the reader may be of another version."""

_FORGOTTEN = -1
_PACKAGE = os.path.dirname(_core.__file__) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(os.__file__) + os.sep, "<frozen")


def _name_process() -> None:
    """A process id may repeat in another PID namespace."""
    global _process
    _process = os.urandom(8).hex()


_process = ""
_name_process()
os.register_at_fork(after_in_child=_name_process)


class Envelope(TypedDict):
    peer: int | None
    tag: int | None
    group: str | None
    of_collective: bool
    nbytes: int
    what: str


class Wait(TypedDict):
    thread: int
    since_ns: int
    seconds: float
    for_any: bool
    on_future: bool


class Operation(Envelope):
    kind: str
    number: int
    under_way: bool
    watched: bool
    wait: Wait | None


class Thread(TypedDict):
    id: int
    name: str
    at: str
    is_main: bool
    waits_for_threads: bool


class Report(TypedDict):
    format: int
    job: str
    name: str
    rank: int
    size: int
    is_server: bool
    """Its `name` is then its address."""
    pid: int
    process: str
    program: str
    age_seconds: float
    closing: bool
    lost: list[int]
    groups: dict[str, list[int]]
    threads: list[Thread]
    operations: list[Operation]  # One that several threads wait for is there once for each.
    all_listed: bool
    unmatched: list[Envelope]
    stats: dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """The communicator that `tw.init`, `tw.listen` or `tw.connect` made."""

    endpoint: Endpoint
    name: str
    job: str
    transport_of: Callable[[int], str]

    @property
    def public_id(self) -> str:
        """Stands for the job wherever others can read it."""
        return sha256.digest(self.job.encode()).hex()[:12]

    @property
    def numbering(self) -> Numbering:
        return Numbering(*((0, []) if self.endpoint._is_star else self.endpoint._membership()))


def stats(endpoint: Endpoint, transport_of: Callable[[int], str]) -> dict[str, Any]:
    """`Communicator.stats`."""
    lost = endpoint._lost()  # This also reads what has arrived.
    traffic, budget_used = endpoint._traffic()
    waited_ns, total_ns, _ = endpoint._waited()
    nothing = dict.fromkeys(traffic[_FORGOTTEN], 0)

    def of_peer(rank: int, member: int) -> dict[str, Any]:
        return {
            "transport": transport_of(member),
            "lost": rank in lost,
            **traffic.get(member, nothing),
            "seconds_waited": waited_ns.get(member, 0) / 1e9,
        }

    peers: Any
    if endpoint._is_star:
        counted = [*traffic.values()]
        peers = {rank: of_peer(rank, rank) for rank in sorted(traffic) if rank != _FORGOTTEN}
    else:
        counted = peers = [of_peer(*pair) for pair in enumerate(endpoint._membership()[1])]
    return {
        **{name: sum(one[name] for one in counted) for name in nothing},
        "seconds_waited": total_ns / 1e9,
        "pending": endpoint._pending()[1],
        "unmatched": endpoint._unmatched()[1],
        "budget_used": budget_used,
        "peers": peers,
    }


def peers_in(counters: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """With their ranks. A server's are a dict, whose keys JSON has made into text."""
    peers = counters["peers"]
    pairs = peers.items() if isinstance(peers, dict) else enumerate(peers)
    return [(int(rank), peer) for rank, peer in pairs]


def report(subject: Subject, own_threads: Collection[int]) -> Report:
    endpoint = subject.endpoint
    counters = stats(endpoint, subject.transport_of)
    numbering = subject.numbering
    listed, total = endpoint._pending()
    pending = numbering.renumbered(listed)
    foreign = blocked_threads()
    now_ns = time.monotonic_ns()
    operations = [_operation(one, wait) for one in pending for wait in _waits(one, foreign, now_ns)]
    unmatched = [_envelope(one) for one in numbering.renumbered(endpoint._unmatched()[0])]
    named = {one["group"] for one in (*operations, *unmatched)}
    groups = {
        group_name(context): [*map(numbering.rank_of, filter(numbering.has, members))]
        for context, members in endpoint._groups().items()
    }
    return {
        "format": FORMAT,
        "job": subject.public_id,
        "name": subject.name,
        "rank": endpoint.rank,
        "size": endpoint.size,
        "is_server": endpoint._is_star,
        "pid": os.getpid(),
        "process": _process,
        "program": sys.argv[0] if sys.argv else "",  # Its arguments may hold secrets.
        "age_seconds": endpoint._waited()[2] / 1e9,
        "closing": endpoint._is_closed(),
        "lost": [rank for rank, peer in peers_in(counters) if peer["lost"]],
        "groups": {group: members for group, members in groups.items() if group and group in named},
        "threads": _threads(own_threads),
        "operations": operations,
        "all_listed": len(listed) == total,
        "unmatched": unmatched,
        "stats": counters,
    }


def group_name(context: int) -> str | None:
    return f"{context:016x}" if context else None


def _envelope(item: Pending | Unmatched) -> Envelope:
    return {
        "peer": item.route.peer,
        "tag": None if item.route.of_collective else item.route.tag,
        "group": group_name(item.route.context),
        "of_collective": item.route.of_collective,
        "nbytes": item.nbytes,
        "what": item.what,
    }


def _waits(one: Pending, foreign: dict[int, Blocked], now_ns: int) -> Sequence[Wait | None]:
    behind = [token for token, blocked in foreign.items() if one.thread in blocked.behind]
    tokens = sorted({*behind, *one.foreign_waits} & {*foreign}, reverse=True)
    since = {foreign[token].thread: foreign[token].since_ns for token in tokens}
    waits = [_wait(thread, since[thread], now_ns, False, True) for thread in since]
    if one.thread:
        waits.append(_wait(one.thread, one.since_ns, now_ns, one.for_any, False))
    return waits or [None]


def _wait(thread: int, since_ns: int, now_ns: int, for_any: bool, on_future: bool) -> Wait:
    return {
        "thread": thread,
        "since_ns": since_ns,
        "seconds": (now_ns - since_ns) / 1e9,
        "for_any": for_any,
        "on_future": on_future,
    }


def _operation(one: Pending, wait: Wait | None) -> Operation:
    return {
        **_envelope(one),
        "kind": "accept" if one.route.context == ADMISSION_CONTEXT else one.kind.name.lower(),
        "number": one.number,
        "under_way": one.under_way,
        "watched": one.watched,
        "wait": wait,
    }


def _threads(own_threads: Collection[int]) -> list[Thread]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return [
        {
            "id": ident,
            "name": names.get(ident, str(ident)),
            "at": _place(frame),
            "is_main": ident == threading.main_thread().ident,
            "waits_for_threads": frame.f_code.co_filename == threading.__file__,
        }
        for ident, frame in sys._current_frames().items()
        if ident not in own_threads and _runs_the_program(ident, names.get(ident, ""), frame)
    ]


def _runs_the_program(ident: int, name: str, frame: FrameType) -> bool:
    if ident in callback_threads():
        return frame.f_code is not Watcher.wait.__code__
    return not name.startswith("tensorwire-")


def _place(top: FrameType) -> str:
    """The innermost line of the user's own program, if the thread has one."""
    frame: FrameType | None = top
    while frame is not None and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    frame = frame or top
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "-packages/" in path
