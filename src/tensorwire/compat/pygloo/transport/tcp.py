"""`pygloo.transport.tcp`. A device only chooses the addresses offered to ranks on other hosts."""

import builtins
import socket
from dataclasses import dataclass

import tensorwire as tw
from tensorwire.lowlevel import own_addresses

__all__ = ["CreateDevice", "Device", "attr"]


@dataclass
class attr:
    """`iface` comes before `hostname`. With neither, the addresses are chosen as by `tw.init`."""

    hostname: str = ""
    iface: str = ""
    ai_family: int = socket.AF_UNSPEC


class Device:
    """Chooses the addresses that are offered to ranks on other hosts."""

    def __init__(self, attributes: attr) -> None:
        if not isinstance(attributes, attr):
            raise TypeError(f"expected a pygloo.transport attr, not {type(attributes).__name__}")
        try:
            found = own_addresses(attributes.iface, attributes.hostname, attributes.ai_family)
            self._addresses = ",".join(found)
        except (OSError, ValueError) as error:
            raise tw.Error(f"cannot make a device for {attributes}: {error}") from None

    def str(self) -> builtins.str:
        """Text that lists those addresses."""
        return f"tensorwire, addr=[{self._addresses or 'auto'}]"


def CreateDevice(attributes: attr) -> Device:
    """Make a device, or raise `RuntimeError` if there is no such interface or host name."""
    return Device(attributes)
