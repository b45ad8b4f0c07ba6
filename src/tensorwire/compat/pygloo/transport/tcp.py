"""`pygloo.transport.tcp`. A device only chooses the addresses offered to ranks on other hosts."""

import builtins
import socket
from dataclasses import dataclass

from tensorwire._base.errors import Error
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.net import sockets

__all__ = ["CreateDevice", "Device", "attr"]


@dataclass
class attr:
    """`iface` comes before `hostname`. With neither, the addresses are chosen as by `tw.init`."""

    hostname: str = ""
    iface: str = ""
    ai_family: int = socket.AF_UNSPEC


class Device:
    def __init__(self, attributes: attr) -> None:
        if not isinstance(attributes, attr):
            raise TypeError(f"expected a pygloo.transport attr, not {type(attributes).__name__}")
        try:
            self._addresses = ",".join(_addresses(attributes))
        except (OSError, ValueError) as error:
            raise Error(f"cannot make a device for {attributes}: {error}") from None

    def str(self) -> builtins.str:
        return f"tensorwire, addr=[{self._addresses or 'auto'}]"


def CreateDevice(attributes: attr) -> Device:
    return Device(attributes)


def _addresses(attributes: attr) -> list[str]:
    choice = attributes.iface or _host_choice(attributes.hostname)
    if not choice and not attributes.ai_family:
        return []
    offered = Interfaces(choice).offered()
    if not attributes.ai_family:
        return offered
    wants_ipv6 = attributes.ai_family == socket.AF_INET6
    fitting = [address for address in offered if (":" in address) == wants_ipv6]
    if choice and not fitting:
        raise ValueError(f"{choice} has no address of that family")
    return fitting


def _host_choice(hostname: str) -> str:
    if not hostname:
        return ""
    if sockets.is_loopback(hostname):
        return "lo"
    # A host's own name often means 127.0.1.1, which was not meant and is of no use to others.
    return ",".join(host for host in sockets.resolve(hostname) if not sockets.is_loopback(host))
