"""Non-blocking sockets that a forked child does not keep.

A child that kept one would hide its parent's death, or hold its port.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import weakref
from collections.abc import Iterator

from tensorwire._base import locks
from tensorwire._bootstrap.net.loop import WRITE, ready

Address = tuple[str, int] | str
"""An IP address and a port, or a name in the abstract Unix namespace."""

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_forking = locks.new_rlock()  # No fork falls between making a socket and listing it.


def _close_in_child() -> None:
    for sock in list(_open):
        sock.close()
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child
)


def _adopt(sock: socket.socket) -> socket.socket:
    _open.add(sock)
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


@contextlib.contextmanager
def _new(address: Address) -> Iterator[socket.socket]:
    """A socket of the right family, closed if setting it up fails."""
    if isinstance(address, str):
        family = socket.AF_UNIX
    else:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with _forking:
        sock = _adopt(socket.socket(family))
    try:
        # On outgoing sockets too: their TIME_WAIT would otherwise keep a listener off the port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield sock
    except BaseException:
        sock.close()
        raise


def _native(address: Address) -> tuple[str, int] | str:
    return "\0" + address if isinstance(address, str) else address


def listen(address: Address) -> socket.socket:
    with _new(address) as sock:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(_native(address))
        sock.listen(65535)  # The kernel lowers this to its own limit.
        return sock


def listen_as(name: str, hosts: list[str], port: int, *, may_widen: bool) -> list[socket.socket]:
    """On one port of those `hosts` that are ours, which are what `name` resolves to."""
    if may_widen and any(map(is_loopback, hosts)) and not is_loopback(name):
        # Debian maps a host's name to 127.0.1.1. Other hosts know it by an address of ours that we
        # cannot tell from here.
        return _listen_on(["::"], port) or _listen_on(["0.0.0.0"], port)
    return _listen_on(hosts, port)


def _listen_on(hosts: list[str], port: int) -> list[socket.socket]:
    listeners: list[socket.socket] = []
    for host in hosts:
        try:
            listeners.append(listen((host, port)))
            port = listeners[-1].getsockname()[1]
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                for listener in listeners:
                    listener.close()
                raise
    return listeners


def accept(listener: socket.socket) -> socket.socket:
    with _forking:
        return _adopt(listener.accept()[0])


async def connect(address: Address) -> socket.socket:
    with _new(address) as sock:
        code = sock.connect_ex(_native(address))
        if code == errno.EINPROGRESS:
            await ready(sock, WRITE)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # With no listener, the kernel may pick that very port for our end, and connect us to it.
        if not code and not isinstance(address, str) and sock.getsockname() == sock.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
        return sock


def has_listener(name: str) -> bool:
    with _new(name) as sock, sock:
        return sock.connect_ex(_native(name)) != errno.ECONNREFUSED


def pair() -> tuple[socket.socket, socket.socket]:
    with _forking:
        one, other = socket.socketpair()
        return _adopt(one), _adopt(other)


def peer_process(sock: socket.socket) -> tuple[int, int]:
    """The process id and user id at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def peer_host(sock: socket.socket) -> str:
    try:
        return str(sock.getpeername()[0]).removeprefix("::ffff:")
    except OSError:  # It has gone already.
        return "an unknown address"


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name or an address") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Whether `host` means loopback on every machine. A host's own name never does."""
    if is_address(host):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() in ("localhost", "ip6-localhost", "localhost.localdomain")


def is_this_host(host: str) -> bool:
    """Whether a server here could be reached as `host`. Raises if the name does not resolve."""
    if is_loopback(host):
        return True
    for address in resolve(host):
        try:
            with _new((address, 0)) as sock, sock:
                sock.bind((address, 0))
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
        else:
            return True
    return False


def out_of_descriptors(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def describe(address: Address) -> str:
    if isinstance(address, str):
        return "a Unix socket on this host"
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
