"""Our own store over TCP, and the rule for where it may listen."""

import errno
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

    def _addresses(self) -> list[Address]:
        return [(host, self.port) for host in self._hosts()]

    def _listen(self) -> list[socket.socket]:
        hosts = self._hosts()
        own_name = any(map(sockets.is_loopback, hosts)) and not sockets.is_loopback(self.host)
        if own_name and self._secret:
            # Debian maps a host's name to 127.0.1.1. Other hosts know it by an address of ours
            # that we cannot tell from here.
            return self._listen_on(["::"]) or self._listen_on(["0.0.0.0"])
        if listeners := self._listen_on(hosts):
            return listeners
        raise Error(f"cannot serve {self._title}: that is not an address of this host")

    def _listen_on(self, hosts: list[str]) -> list[socket.socket]:
        listeners: list[socket.socket] = []
        for host in hosts:
            try:
                listeners.append(sockets.listen((host, self.port)))
                self.port = listeners[-1].getsockname()[1]
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    for listener in listeners:
                        listener.close()
                    raise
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
