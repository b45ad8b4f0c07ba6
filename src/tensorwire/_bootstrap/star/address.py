"""A server's address as people type it, and where it may listen."""

import errno
import re
import socket

from tensorwire._base import typed
from tensorwire._base.errors import Error
from tensorwire._bootstrap.interfaces import own_addresses
from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.hosts import host_and_port

_EVERY_INTERFACE = {"0.0.0.0": (socket.AF_INET, "127.0.0.1"), "::": (socket.AF_INET6, "::1")}


class AddressError(Error, ValueError):
    """The address is well formed, but cannot be listened on."""


def split_address(address: object, *, listening: bool) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f"address must be a str such as 'tcp://host:7000', not {address!r}")
    text = re.sub(r"^tcp://", "", typed.unquoted(address), flags=re.IGNORECASE)
    try:
        if "://" in text:
            raise ValueError(f"{text.partition('://')[0]}:// is not known")
        text = re.sub(r"^\*?:(?=[0-9])", "0.0.0.0:", text)
        host, port = host_and_port(text, lowest_port=0 if listening else 1)
    except ValueError as error:
        raise ValueError(f"{address!r} is not of the form tcp://host:port: {error}") from None
    if not listening and host in _EVERY_INTERFACE:
        host = _EVERY_INTERFACE[host][1]
    return host, port


def url_of(host: str, port: int) -> str:
    return f"tcp://{sockets.describe((host, port))}"


def listen_at(host: str, port: int, has_secret: bool) -> tuple[list[socket.socket], str]:
    """The listeners, and the address that clients should be given."""
    cannot = f"cannot listen on {url_of(host, port)}"
    try:
        hosts = sockets.resolve(host)
        if not has_secret:
            hosts = [*filter(sockets.is_loopback, hosts)]
        if not hosts:
            raise AddressError(
                f"{cannot}: without a secret a server listens on loopback only, because anyone who "
                "could reach it could connect. Give it and its clients the same random text, as "
                "secret= or in TENSORWIRE_SECRET"
            )
        listeners = sockets.listen_as(host, hosts, port, may_widen=has_secret)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AddressError(f"{cannot}: the address is already in use") from None
        raise AddressError(f"{cannot}: {error.strerror}") from None
    if not listeners:
        raise AddressError(f"{cannot}: that is not an address of this host")
    if host in _EVERY_INTERFACE:
        family, loopback = _EVERY_INTERFACE[host]
        host = next(iter(own_addresses(family=family)), loopback)
    return listeners, url_of(host, listeners[0].getsockname()[1])
