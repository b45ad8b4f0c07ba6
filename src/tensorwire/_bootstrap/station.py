"""Listening for the other processes of a job, and calling them."""

import contextlib
import socket
from collections.abc import Sequence

from tensorwire._base import errors
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.connection import Connection
from tensorwire._bootstrap.net.dial import dial
from tensorwire._bootstrap.net.handshake import Acceptor, Authenticator, RefusedError
from tensorwire._bootstrap.net.loop import Loop
from tensorwire._bootstrap.peer_address import PeerAddress


class ElsewhereError(ConnectionError):
    """The address's owner is not on this host, and does not listen on the network."""


class Station:
    def __init__(self, who: str, interfaces: Interfaces, transport: str) -> None:
        self.who, self.interfaces = who, interfaces
        self.loop = Loop()
        self.address = PeerAddress(tcp_only=transport == "tcp")

    def listen_on_host(self, acceptor: Acceptor, *, tcp: bool) -> None:
        acceptor.add(sockets.listen(self.address.unix_name))
        if tcp:
            self.listen_on_loopback(acceptor)

    def listen_on_loopback(self, acceptor: Acceptor) -> None:
        listener = self.interfaces.listen("127.0.0.1") or self.interfaces.listen("::1")
        self.address.loopback = _add(acceptor, listener)

    def listen_on_network(self, acceptor: Acceptor, proven: Sequence[str]) -> None:
        for host in self.interfaces.offered(proven):
            self.address.network += _add(acceptor, self.interfaces.listen(host))
        if not self.address.network:
            raise errors.Error(f"{self.who} has peers on other hosts, but no network address")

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
