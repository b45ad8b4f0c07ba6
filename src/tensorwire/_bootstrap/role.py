"""What rank 0 and the members have in common while they join."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from tensorwire._base import errors
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.needs import Needs
from tensorwire._bootstrap.net.connection import Connection, Message
from tensorwire._bootstrap.net.handshake import Acceptor
from tensorwire._bootstrap.net.loop import Flag
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire._bootstrap.secret import Secret
from tensorwire._bootstrap.station import Station
from tensorwire._bootstrap.store_worker import StoreWorker


@dataclass(frozen=True)
class JoinConfig:
    rank: int
    size: int
    name: str
    transport: str
    version: int
    secret: Secret
    needs: Needs
    elastic: bool


class JoinRole(Station, ABC):
    def __init__(self, config: JoinConfig, store: StoreWorker, interfaces: Interfaces) -> None:
        super().__init__(f"rank {config.rank}", interfaces, config.transport)
        self.config, self.store = config, store
        self.job = self.published = ""
        self.ids: list[str] = []
        self.connections: dict[int, Connection] = {}
        self.changed = Flag()
        self.acceptor: Acceptor | None = None
        self.pids = {config.rank: os.getpid()}
        self.hosts = [0]  # For each rank, the lowest rank on its host.
        self.handicap: errors.Error | None = None
        """Why this rank cannot join, if that is known before it meets the others."""

    @abstractmethod
    async def meet(self) -> None:
        """Fill in `job`, `published`, `connections`, `pids`, `hosts` and `ids`."""

    @abstractmethod
    def holdup(self) -> str:
        """What the join is waiting for."""

    def abandon(self, error: BaseException) -> None:
        if self.acceptor:
            self.acceptor.close()
        for connection in self.connections.values():
            connection.close()
        self.store.close(failed=True)

    def secrets_for(self, leader: PeerAddress) -> list[bytes]:
        return self.config.secret.choices(leader.secret)

    def introduce(self, connection: Connection, obstacle: str = "") -> None:
        config = self.config
        address = self.address
        connection.post(
            version=config.version,
            id=address.id,
            rank=config.rank,
            size=config.size,
            tcp=address.tcp_only,
            encrypts=config.secret.encrypts,
            elastic=config.elastic,
            pid=os.getpid(),
            handicap=str(self.handicap or obstacle),
        )

    def check_needs(self) -> None:
        """Once every connection is there, and while the others can still be told."""
        local_peers = sum(
            connection.socket.family == socket.AF_UNIX for connection in self.connections.values()
        )
        if not self.config.needs.are_met(local_peers):
            raise self.config.needs.shortage()


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 2" or "ranks 2, 5, 6". A long list is cut short."""
    numbers = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(numbers) - 32} more" if len(numbers) > 32 else ""
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(numbers[:32])}{more}"


def failure_message(error: BaseException, rank: int) -> Message:
    """Tell other ranks why the join ended at `rank`."""
    if isinstance(error, errors.PeerLostError):
        return {"failed": str(error), "lost": error.rank}
    if isinstance(error, errors.Error):
        return {"failed": str(error), "timeout": isinstance(error, TimeoutError)}
    if isinstance(error, MemoryError):
        return {"failed": f"rank {rank} ran out of memory while joining", "lost": rank}
    return {"failed": f"rank {rank} left while joining ({type(error).__name__})", "lost": rank}


def raise_if_failed(message: Message) -> None:
    match message:
        case {"failed": str(text), "lost": int(rank)}:
            raise errors.PeerLostError(text, rank)
        case {"failed": str(text), "timeout": True}:
            raise errors.TimeoutError(text)
        case {"failed": str(text)}:
            raise errors.Error(text)
