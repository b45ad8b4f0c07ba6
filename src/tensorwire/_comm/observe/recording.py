"""The file in which a job's ranks leave their finished operations, until the launcher reads it.

Each batch is one line, appended by one write. A rank that is killed spoils at most that line.
"""

import base64
import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorwire._comm.observe.numbering import Numbering
from tensorwire._comm.observe.report import Subject
from tensorwire._core import EVENT_BYTES, Event, unpack_events

MOST_EVENTS = 1_000_000
"""For each rank of each communicator. Later ones are only counted."""


@dataclass
class Recorded:
    """All that one rank of one communicator recorded."""

    job: str
    name: str
    rank: int
    pid: int
    launched_as: str
    events: list[Event] = field(default_factory=list)
    dropped: int = 0


class Recording:
    def __init__(self, subject: Subject, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._endpoint = subject.endpoint
        rank = self._endpoint.rank
        launched_as = os.environ.get("RANK", str(rank))
        self._source = [subject.public_id, subject.name, rank, os.getpid(), launched_as]
        numbering = subject.numbering
        self._numbering = [numbering.context, numbering.members if numbering.context else []]
        self._room = MOST_EVENTS
        self._unsaved = 0
        self._endpoint._trace(True)
        self._append(b"", [])

    def save(self, go_on: bool = True) -> None:
        packed, calls, dropped = self._endpoint._trace(go_on)
        kept = min(len(packed) // EVENT_BYTES, self._room)
        self._room -= kept
        self._unsaved += dropped + len(packed) // EVENT_BYTES - kept
        if kept or self._unsaved:
            self._append(packed[: kept * EVENT_BYTES], calls)

    def close(self) -> None:
        self.save(go_on=False)
        os.close(self._file)

    def _append(self, packed: bytes, calls: list[str]) -> None:
        head = json.dumps([self._source, self._unsaved, calls, self._numbering]).encode()
        line = b"\n%b\t%b." % (head, base64.b64encode(packed))
        self._unsaved += len(packed) // EVENT_BYTES
        with contextlib.suppress(OSError):  # A full disk costs events, and not the job.
            if os.write(self._file, line) == len(line):
                self._unsaved = 0


def read(lines: Iterable[bytes]) -> list[Recorded]:
    found: dict[tuple[str, int], Recorded] = {}
    for line in lines:
        if not line.rstrip().endswith(b".") or b"\t" not in line:
            continue
        head, _, body = line.rstrip().removesuffix(b".").partition(b"\t")
        source, dropped, calls, numbering = json.loads(head)
        recorded = Recorded(*source)
        recorded = found.setdefault((recorded.job, recorded.rank), recorded)
        recorded.events += Numbering(*numbering).renumbered(
            unpack_events(base64.b64decode(body), calls)
        )
        recorded.dropped += dropped
    return list(found.values())
