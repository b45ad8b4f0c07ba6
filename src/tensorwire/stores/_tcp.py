"""Our own store over TCP, and the rule for where it may listen."""

import socket

from tensorwire._base.arguments import checked_timeout
from tensorwire._base.errors import Error
from tensorwire._bootstrap.net import sockets, tls
from tensorwire._bootstrap.net.sockets import Address
from tensorwire.stores._base import UnavailableError, checked_endpoint
from tensorwire.stores._served import ServedStore


class SecretNeededError(Error, ValueError):
    """The store would be open to the network."""


class TCPEndpoint(ServedStore):
    """What a `tcp://` URL opens. Each call makes one attempt, and the join repeats it."""

    host: str

    def __init__(self, host: str, port: int, *, may_serve: bool, timeout: float | None = 0) -> None:
        title = f"the TCP store at {sockets.describe((host, port))}"
        super().__init__(title, may_serve=may_serve, timeout=timeout)
        tls.check_possible(self._secret)
        self.host, self.port = host, port
        if sockets.is_address(host):
            self._hosts()

    def _hosts(self) -> list[str]:
        try:
            hosts = sockets.resolve(self.host)
        except socket.gaierror as error:  # A scheduler may publish the name only later.
            raise UnavailableError(f"cannot resolve {self.host!r}: {error.strerror}") from None
        if self._secret:
            return hosts
        if loopback := [host for host in hosts if sockets.is_loopback(host)]:
            return loopback
        raise SecretNeededError(
            f"{self._title} is not on loopback. Without a secret it serves loopback only, because "
            "anyone who could reach it could join the job. Set TENSORWIRE_SECRET to the same "
            "random text for every rank"
        )

    def _is_here(self) -> bool:
        return sockets.is_this_host(self.host)

    def _addresses(self) -> list[Address]:
        return [(host, self.port) for host in self._hosts()]

    def _listen(self) -> list[socket.socket]:
        may_widen = bool(self._secret)
        listeners = sockets.listen_as(self.host, self._hosts(), self.port, may_widen=may_widen)
        if not listeners:
            raise Error(f"cannot serve {self._title}: that is not an address of this host")
        self.port = listeners[0].getsockname()[1]
        return listeners


class TCPStore(TCPEndpoint):
    """A store that one process serves (`serve=True`) until it closes it.

    A server given port 0 picks a free one and puts it in `port`. A client's calls wait up to
    `timeout` seconds for the server. Both sides prove `TENSORWIRE_SECRET`; without one, the store
    works on loopback only. With `TENSORWIRE_ENCRYPT` on, it speaks TLS.
    """

    def __init__(self, host: str, port: int, *, serve: bool = False, timeout: float = 60.0) -> None:
        host, port = checked_endpoint(host, port, lowest_port=0 if serve else 1)
        super().__init__(host, port, may_serve=False, timeout=checked_timeout(timeout))
        if serve and not self._serve():
            raise Error(f"cannot serve {self._title}: the address is already in use")
