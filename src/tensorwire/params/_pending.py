"""Which clients wait for which, at the lead server."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorwire.lowlevel import Deadline
from tensorwire.params import _protocol as protocol

_NEVER = Deadline(None)
_AIMS = {
    protocol.PUSH: "a synchronous step",
    protocol.BARRIER: "barrier()",
    protocol.JOIN: "join()",
}


class Commit(NamedTuple):
    client: int
    operation: int
    call_id: int
    """The tag of its PREPARE requests."""
    servers: list[int]
    timeout: float | None
    deadline: Deadline
    """What was left of that timeout when the commit came."""


class PendingCommits:
    def __init__(self, clients: Iterable[int]) -> None:
        self.clients = set(clients)
        """Those that have not left or died."""
        self.waiting: dict[int, Commit] = {}
        self.soonest = _NEVER
        """No timeout runs out before this."""

    def add(self, commit: Commit) -> None:
        self.waiting[commit.client] = commit
        self.soonest = min(self.soonest, commit.deadline)

    def take_ready(self) -> list[Commit]:
        """Those that wait for nobody any more, in rank order. They all wait for the same thing.

        A client that waits for something later in this order holds nobody up: one that has run
        out of data and joined is left out of the others' steps.
        """
        if self.waiting and self.waiting.keys() >= self.clients:
            for operation in (protocol.PUSH, protocol.BARRIER, protocol.JOIN):
                ranks = [rank for rank, one in self.waiting.items() if one.operation == operation]
                if ranks:
                    return [self.waiting.pop(rank) for rank in sorted(ranks)]
        return []

    def take_expired(self) -> list[tuple[Commit, list[int]]]:
        """Those whose time has run out, each with the ranks that it still waited for."""
        if not self.soonest.has_passed():
            return []
        absent = sorted(self.clients - self.waiting.keys())
        late = [rank for rank, one in self.waiting.items() if one.deadline.has_passed()]
        expired = [(self.waiting.pop(rank), absent) for rank in late]
        self.soonest = min((one.deadline for one in self.waiting.values()), default=_NEVER)
        return expired


def timeout_text(commit: Commit, absent: list[int]) -> str:
    ranks = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
    return (
        f"rank {commit.client} timed out after {commit.timeout:g} s in {_AIMS[commit.operation]}, "
        f"waiting for {ranks}. Its request was withdrawn, and may be made again."
    )
