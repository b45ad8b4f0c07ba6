"""A card says where a rank listens. Rank 0's lies in the store, so reading one trusts nothing."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from tensorwire._net import sockets
from tensorwire._net.line import GarbledError, Message, decode

CARD_KEY = "leader"
"""Holds rank 0's card, with a random secret if none was set."""

KNOCK_KEY = "knock"
"""Holds the id of a card that a member cannot reach: it asks rank 0 to listen on the network."""

BLANK = b"-"
_ADDRESS_LIMIT = 64


@dataclass
class Card:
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
    def from_message(cls, message: Any) -> "Card":
        match message:
            case {
                "id": str(card_id),
                "tcp_only": bool(tcp_only),
                "loopback": list(loopback),
                "network": list(network),
                "secret": str(secret),
            } if re.fullmatch("[0-9a-f]{32}", card_id) and re.fullmatch("[0-9a-f]*", secret):
                return cls(card_id, tcp_only, _addresses(loopback), _addresses(network), secret)
        raise GarbledError("received a malformed card")

    @classmethod
    def from_entry(cls, entry: bytes | None) -> "Card | None":
        try:
            return cls.from_message(decode(entry)) if entry else None
        except GarbledError:
            return None


def _addresses(items: list[Any]) -> list[tuple[str, int]]:
    addresses = []
    for item in items[:_ADDRESS_LIMIT]:
        match item:
            case [str(host), int(port)] if sockets.is_address(host) and 0 < port < 65536:
                addresses.append((host, port))
            case _:
                raise GarbledError("received a malformed address")
    return addresses
