"""What rank 0 and the members have in common while they join."""

import contextlib
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorwire._base import errors
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.needs import Needs
from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.connection import Connection, Message
from tensorwire._bootstrap.net.dial import dial
from tensorwire._bootstrap.net.handshake import Acceptor, Authenticator, RefusedError
from tensorwire._bootstrap.net.loop import Flag, Loop
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire._bootstrap.secret import Secret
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


class ElsewhereError(ConnectionError):
    """The address's owner is not on this host, and does not listen on the network."""


class JoinRole(ABC):
    def __init__(self, config: JoinConfig, store: StoreWorker, interfaces: Interfaces) -> None:
        self.config, self.store, self.interfaces = config, store, interfaces
        self.loop = Loop()
        self.address = PeerAddress(tcp_only=config.transport == "tcp")
        self.job = ""
        self.connections: dict[int, Connection] = {}
        self.changed = Flag()
        self.acceptor: Acceptor | None = None
        self.pids = {config.rank: os.getpid()}
        self.hosts = [0]  # For each rank, the lowest rank on its host.
        self.handicap: errors.Error | None = None
        """Why this rank cannot join, if that is known before it meets the others."""

    @abstractmethod
    async def meet(self) -> None:
        """Fill in `job`, `connections` and `pids`."""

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

    def listen_on_host(self, acceptor: Acceptor, *, tcp: bool) -> None:
        acceptor.add(sockets.listen(self.address.unix_name))
        if tcp:
            listener = self.interfaces.listen("127.0.0.1") or self.interfaces.listen("::1")
            self.address.loopback = _add(acceptor, listener)

    def listen_on_network(self, acceptor: Acceptor, proven: Sequence[str]) -> None:
        for host in self.interfaces.offered(proven):
            self.address.network += _add(acceptor, self.interfaces.listen(host))
        if not self.address.network:
            raise errors.Error(
                f"rank {self.config.rank} has peers on other hosts, but no network address"
            )

    async def call(self, address: PeerAddress, secrets: Sequence[bytes]) -> Connection:
        """Connect to an address's owner, by the best way and the first secret that work."""
        for secret in secrets[:-1]:
            with contextlib.suppress(RefusedError):
                return await self._call_with(address, secret)
        return await self._call_with(address, secrets[-1])

    async def _call_with(self, address: PeerAddress, secret: bytes) -> Connection:
        authenticator = Authenticator(address.id, secret)
        try:
            probe = await sockets.connect(address.unix_name)
        except ConnectionRefusedError:
            if not address.network:
                raise ElsewhereError("nothing listens at its address on this host") from None
            return await dial(
                self.loop, authenticator, self.interfaces.nearest_first(address.network)
            )
        if not (address.tcp_only or self.address.tcp_only):
            return await authenticator.call(self.loop, probe)
        probe.close()
        return await dial(self.loop, authenticator, address.loopback)


def _add(acceptor: Acceptor, listener: socket.socket | None) -> list[tuple[str, int]]:
    if listener is None:
        return []
    acceptor.add(listener)
    return [listener.getsockname()[:2]]


def network_address(connection: Connection) -> str | None:
    """Our address on a connection that crosses hosts, or `None` for one that stays on this host."""
    if connection.socket.family == socket.AF_UNIX:
        return None
    host: str = connection.socket.getsockname()[0]
    return None if sockets.is_loopback(host) else host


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
