"""What rank 0 and the members have in common while they join."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tensorwire import _errors
from tensorwire._net import sockets
from tensorwire._net.dial import dial
from tensorwire._net.gate import Door, Gate
from tensorwire._net.line import Line, Message
from tensorwire._net.loop import Flag, Loop
from tensorwire._rendezvous.card import Card
from tensorwire._rendezvous.clerk import Clerk
from tensorwire._rendezvous.interfaces import Interfaces
from tensorwire._rendezvous.needs import Needs


@dataclass(frozen=True)
class Terms:
    rank: int
    size: int
    name: str
    transport: str
    version: int
    secret: bytes = field(repr=False)
    needs: Needs


class ElsewhereError(ConnectionError):
    """The card's owner is not on this host, and does not listen on the network."""


class Party(ABC):
    def __init__(self, terms: Terms, clerk: Clerk, interfaces: Interfaces) -> None:
        self.terms, self.clerk, self.interfaces = terms, clerk, interfaces
        self.loop = Loop()
        self.card = Card(tcp_only=terms.transport == "tcp")
        self.job = ""
        self.lines: dict[int, Line] = {}
        self.changed = Flag()
        self.gate: Gate | None = None
        self.pids = {terms.rank: os.getpid()}
        self.handicap: _errors.Error | None = None
        """Why this rank cannot join, if that is known before it meets the others."""

    @abstractmethod
    async def meet(self) -> None:
        """Fill in `job`, `lines` and `pids`."""

    @abstractmethod
    def holdup(self) -> str:
        """What the join is waiting for."""

    def abandon(self, error: BaseException) -> None:
        if self.gate:
            self.gate.close()
        for line in self.lines.values():
            line.close()
        self.clerk.close(failed=True)

    def secret_for(self, leader: Card) -> bytes:
        return self.terms.secret or leader.secret.encode()

    def introduce(self, line: Line) -> None:
        terms = self.terms
        card = self.card
        line.post(
            version=terms.version,
            id=card.id,
            rank=terms.rank,
            size=terms.size,
            tcp=card.tcp_only,
            pid=os.getpid(),
            handicap=str(self.handicap or ""),
        )

    def check_needs(self) -> None:
        """Once every line is there, and while the others can still be told."""
        local_peers = sum(line.socket.family == socket.AF_UNIX for line in self.lines.values())
        if not self.terms.needs.are_met(local_peers):
            raise self.terms.needs.shortage()

    def listen_on_host(self, gate: Gate, *, tcp: bool) -> None:
        gate.add(sockets.listen(self.card.unix_name))
        if tcp:
            listener = self.interfaces.listen("127.0.0.1") or self.interfaces.listen("::1")
            self.card.loopback = _add(gate, listener)

    def listen_on_network(self, gate: Gate, proven: Sequence[str]) -> None:
        for host in self.interfaces.offered(proven):
            self.card.network += _add(gate, self.interfaces.listen(host))
        if not self.card.network:
            raise _errors.Error(
                f"rank {self.terms.rank} has peers on other hosts, but no network address"
            )

    async def call(self, card: Card, secret: bytes) -> Line:
        """Connect to a card's owner by the best way that works."""
        door = Door(card.id, secret)
        try:
            probe = await sockets.connect(card.unix_name)
        except ConnectionRefusedError:
            if not card.network:
                raise ElsewhereError("nothing listens at its address on this host") from None
            return await dial(self.loop, door, self.interfaces.nearest_first(card.network))
        if not (card.tcp_only or self.card.tcp_only):
            return await door.call(self.loop, probe)
        probe.close()
        return await dial(self.loop, door, card.loopback)


def _add(gate: Gate, listener: socket.socket | None) -> list[tuple[str, int]]:
    if listener is None:
        return []
    gate.add(listener)
    return [listener.getsockname()[:2]]


def network_address(line: Line) -> str | None:
    """Our address on a line that crosses hosts, or `None` for one that stays on this host."""
    if line.socket.family == socket.AF_UNIX:
        return None
    host: str = line.socket.getsockname()[0]
    return None if sockets.is_loopback(host) else host


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 2" or "ranks 2, 5, 6". A long list is cut short."""
    numbers = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(numbers) - 32} more" if len(numbers) > 32 else ""
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(numbers[:32])}{more}"


def failure_message(error: BaseException, rank: int) -> Message:
    """Tell other ranks why the join ended at `rank`."""
    if isinstance(error, _errors.PeerLostError):
        return {"failed": str(error), "lost": error.rank}
    if isinstance(error, _errors.Error):
        return {"failed": str(error), "timeout": isinstance(error, TimeoutError)}
    if isinstance(error, MemoryError):
        return {"failed": f"rank {rank} ran out of memory while joining", "lost": rank}
    return {"failed": f"rank {rank} left while joining ({type(error).__name__})", "lost": rank}


def raise_if_failed(message: Message) -> None:
    match message:
        case {"failed": str(text), "lost": int(rank)}:
            raise _errors.PeerLostError(text, rank)
        case {"failed": str(text), "timeout": True}:
            raise _errors.TimeoutError(text)
        case {"failed": str(text)}:
            raise _errors.Error(text)
