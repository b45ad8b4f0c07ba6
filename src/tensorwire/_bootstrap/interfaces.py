"""Which of this host's addresses a rank offers to other hosts, and which ports it listens on."""

import contextlib
import errno
import functools
import ipaddress
import itertools
import socket
from collections.abc import Sequence

from tensorwire._base import settings, typed
from tensorwire._base.errors import Error
from tensorwire._bootstrap import launchers
from tensorwire._bootstrap.net import sockets

_Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


class Interfaces:
    def __init__(self, adapter_choice: str | None) -> None:
        self.store_host: str | None = None
        self.reserved_ports: set[int | None] = set()
        """The store and torch may yet need these, and they often lie among the ephemeral ports."""
        self._adapter_choice = adapter_choice
        self._ports = settings.PORTS.read()
        setting = settings.INTERFACE
        self._configured = self._select(setting.read(), setting.variable)

    def offered(self, proven: Sequence[str] = ()) -> list[str]:
        """The addresses to listen on. `proven` are those known to have carried this job."""
        return (
            self._configured
            or self._select(self._adapter_choice or "", "the interface")
            or self._select(typed.variable("GLOO_SOCKET_IFNAME"), "GLOO_SOCKET_IFNAME")
            or _source_towards(self.store_host)
            or _source_towards(launchers.master_if_valid()[0])
            or [host for host in self._outward() if host in proven]
            or self._outward()
        )

    def store_addresses(self) -> list[str]:
        """What the store's name means here. On its own host it may mean only loopback."""
        return _resolve_if_possible(self.store_host)

    def nearest_first(self, addresses: list[tuple[str, int]]) -> list[tuple[str, int]]:
        """Put a remote rank's addresses on our subnets first, and those we have ourselves last."""

        def distance(address: tuple[str, int]) -> int:
            host = ipaddress.ip_address(address[0])
            if any(host == own.ip for _, own in self._own):
                return 2
            return 0 if any(host in own.network for _, own in self._own) else 1

        return sorted(addresses, key=distance) if len(addresses) > 1 else addresses

    def listen(self, host: str) -> socket.socket | None:
        """Listen on an allowed port, or return `None` if the address is not usable."""
        with contextlib.ExitStack() as unwanted:
            for port in self._ports or itertools.repeat(0):
                if port and port in self.reserved_ports:
                    continue
                try:
                    listener = sockets.listen((host, port))
                except OSError as error:
                    if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                        return None
                    if port and error.errno in (errno.EADDRINUSE, errno.EACCES):
                        continue
                    raise
                if listener.getsockname()[1] not in self.reserved_ports:
                    return listener
                unwanted.enter_context(listener)
        raise Error(
            f"no port in TENSORWIRE_PORTS={self._ports[0]}-{self._ports[-1]} is free on {host}: "
            "each rank on a host needs one while it joins"
        )

    @functools.cached_property
    def _own(self) -> list[tuple[str, _Interface]]:
        """The addresses of the interfaces that are up, IPv4 first. Link-local ones are left out."""
        import psutil

        up = {name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags}
        found = []
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                    bits = int(ipaddress.ip_address(entry.netmask or 0)).bit_count()
                    found.append((name, ipaddress.ip_interface(f"{entry.address}/{bits}")))
        return sorted((item for item in found if item[0] in up), key=lambda item: item[1].version)

    def _outward(self) -> list[str]:
        return [str(own.ip) for _, own in self._own if not own.is_loopback]

    def _select(self, choices: str, origin: str) -> list[str]:
        """The addresses that match a comma-separated list of names, addresses and subnets."""
        wanted = [choice.strip() for choice in choices.split(",") if choice.strip()]
        hosts = [
            str(own.ip) for want in wanted for name, own in self._own if _matches(want, name, own)
        ]
        if wanted and not hosts:
            present = ", ".join(f"{name} ({own.ip})" for name, own in self._own)
            raise ValueError(f"{origin}={choices!r} matches no interface. This host has {present}")
        return list(dict.fromkeys(hosts))


def own_addresses(interface: str = "", hostname: str = "", family: int = 0) -> list[str]:
    """This host's, on an interface or else under a name. Empty if that leaves the choice open."""
    if hostname and not interface:
        # A host's own name often means 127.0.1.1, which was not meant and is of no use to others.
        found = ["lo"] if sockets.is_loopback(hostname) else sockets.resolve(hostname)
        interface = ",".join(host for host in found if not sockets.is_loopback(host))
    offered = Interfaces(interface).offered() if interface or family else []
    fitting = [one for one in offered if not family or (":" in one) == (family == socket.AF_INET6)]
    if interface and not fitting:
        raise ValueError(f"{interface} has no address of that family")
    return fitting


def _matches(choice: str, name: str, own: _Interface) -> bool:
    try:
        return own.ip in ipaddress.ip_network(choice, strict=False)
    except ValueError:
        return choice.lower() == name.lower()


def _resolve_if_possible(host: str | None) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return sockets.resolve(host) if host else []
    return []


def _source_towards(host: str | None) -> list[str]:
    """Our address on the route to `host`. Connecting a datagram socket sends nothing."""
    for target in _resolve_if_possible(host):
        try:
            family = socket.AF_INET6 if ":" in target else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as sock:
                sock.connect((target, 9))
                source = sock.getsockname()[0]
        except OSError:
            continue
        if not sockets.is_loopback(source):
            return [source]
    return []
