"""Where a rank listens. Rank 0's address lies in the store, so reading one trusts nothing."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.connection import GarbledError, Message, decode

LEADER_KEY = "leader"
"""Holds rank 0's address, with a random secret if none was set."""

KNOCK_KEY = "knock"
"""Holds the id of an address that a member cannot reach, to ask rank 0 to listen on the network."""

JOIN_KEYS = LEADER_KEY, KNOCK_KEY
"""The only keys that a join uses, after the last slash."""

BLANK = b"-"
_ENDPOINT_LIMIT = 64


@dataclass
class PeerAddress:
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    tcp_only: bool = False
    loopback: list[tuple[str, int]] = field(default_factory=list)
    network: list[tuple[str, int]] = field(default_factory=list)
    secret: str = field(default="", repr=False)

    @property
    def unix_name(self) -> str:
        """Only a process in the same network namespace of the same kernel can connect to it."""
        return f"tensorwire-{self.id}"

    def to_message(self) -> Message:
        return dict(vars(self))

    @classmethod
    def from_message(cls, message: Any) -> "PeerAddress":
        match message:
            case {
                "id": str(its_id),
                "tcp_only": bool(tcp_only),
                "loopback": list(loopback),
                "network": list(network),
                "secret": str(secret),
            } if re.fullmatch("[0-9a-f]{32}", its_id) and re.fullmatch("[0-9a-f]*", secret):
                return cls(its_id, tcp_only, _endpoints(loopback), _endpoints(network), secret)
        raise GarbledError("received a malformed address")

    @classmethod
    def from_entry(cls, entry: bytes | None) -> "PeerAddress | None":
        try:
            return cls.from_message(decode(entry)) if entry else None
        except GarbledError:
            return None


def _endpoints(items: list[Any]) -> list[tuple[str, int]]:
    endpoints = []
    for item in items[:_ENDPOINT_LIMIT]:
        match item:
            case [str(host), int(port)] if sockets.is_address(host) and 0 < port < 65536:
                endpoints.append((host, port))
            case _:
                raise GarbledError("received a malformed address")
    return endpoints
