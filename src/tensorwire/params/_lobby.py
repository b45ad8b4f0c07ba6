"""Which clients wait for which, at the lead server."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from tensorwire.params import _protocol as protocol

_AIMS = {
    protocol.PUSH: "a synchronous step",
    protocol.BARRIER: "barrier()",
    protocol.JOIN: "join()",
}


class Commit(NamedTuple):
    client: int
    operation: int
    ticket: int
    """The tag of its STAGE requests."""
    servers: list[int]
    timeout: float | None
    end: float | None
    """When the timeout runs out, on this server's clock."""


class Lobby:
    def __init__(self, clients: Iterable[int]) -> None:
        self.clients = set(clients)
        """Those that have not left or died."""
        self.waiting: dict[int, Commit] = {}
        self._soonest = math.inf
        """No timeout runs out before this."""

    def enter(self, commit: Commit) -> None:
        self.waiting[commit.client] = commit
        if commit.end is not None:
            self._soonest = min(self._soonest, commit.end)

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

    def patience(self) -> float | None:
        """Seconds within which no timeout runs out."""
        return None if self._soonest == math.inf else max(self._soonest - time.monotonic(), 0)

    def take_expired(self) -> list[tuple[Commit, list[int]]]:
        """Those whose time has run out, each with the ranks that it still waited for."""
        now = time.monotonic()
        if now < self._soonest:
            return []
        absent = sorted(self.clients - self.waiting.keys())
        ends = {rank: one.end for rank, one in self.waiting.items() if one.end is not None}
        self._soonest = min((end for end in ends.values() if end > now), default=math.inf)
        return [(self.waiting.pop(rank), absent) for rank, end in ends.items() if end <= now]


def timeout_text(commit: Commit, absent: list[int]) -> str:
    ranks = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
    return (
        f"rank {commit.client} timed out after {commit.timeout:g} s in {_AIMS[commit.operation]}, "
        f"waiting for {ranks}. Its request was withdrawn, and may be made again."
    )
