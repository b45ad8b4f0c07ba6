"""What both ends of a star must know: the secrets, the link's size, and each other's probes."""

import os
import socket
from dataclasses import dataclass, field

from tensorwire._base import settings
from tensorwire._base.settings import RankSettings
from tensorwire._bootstrap import linking
from tensorwire._bootstrap.net import tls
from tensorwire._bootstrap.net.connection import GarbledError, Message
from tensorwire._bootstrap.net.sockets import peer_process
from tensorwire._bootstrap.secret import is_launchers

LABEL = "server"

# An idle client's cells have no pages, so these rings are most of what it costs. With the cells it
# stays below a huge page, which one touch would make resident.
RING_BYTES = 32 << 10
CELLS = 24


@dataclass(frozen=True)
class Terms:
    secrets: list[bytes] = field(repr=False)
    """Those that this end proves or accepts, best first."""
    tcp_only: bool
    settings: RankSettings

    @classmethod
    def of(cls, secret: object) -> "Terms":
        secrets = _secrets(secret)
        tls.check_possible(secrets[0])
        return cls(secrets, settings.TRANSPORT.read() == "tcp", RankSettings())


def _secrets(given: object) -> list[bytes]:
    if given is None:
        value = settings.SECRET.read()
        # One that our launcher made is not the user's wish to keep their other processes out.
        is_waived = value and is_launchers(value) and not settings.ENCRYPT.read()
        return [value, b""] if is_waived else [value]
    if not isinstance(given, str | bytes):
        raise TypeError(f"secret must be a str or bytes, not {type(given).__name__}")
    # As the variable's is, so that the same text gives the same secret.
    value = os.fsencode(given.strip()) if isinstance(given, str) else given
    if not value:
        raise ValueError("secret is empty: leave it out to use TENSORWIRE_SECRET, or none")
    return [value]


def shown(probe: linking.Probe, terms: Terms) -> list[object] | None:
    return [probe.ctypes.data, probe.tobytes().hex()] if terms.settings.cross_memory else None


def pid_if_in_reach(sock: socket.socket, message: Message, terms: Terms) -> int:
    """The peer's, if its probe is found there. Otherwise 0."""
    match message.get("probe"):
        case None:
            return 0
        case [int(address), str(text)] if 0 <= address < 2**64:
            pid = peer_process(sock)[0]
            try:
                expected = bytes.fromhex(text)
            except ValueError:
                raise GarbledError("received a malformed probe") from None
            is_found = terms.settings.cross_memory and linking.finds_probe(pid, address, expected)
            return pid if is_found else 0
    raise GarbledError("received a malformed probe")
