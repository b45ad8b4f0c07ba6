"""What a running job keeps in its store."""

from tensorwire._base import sha256
from tensorwire._bootstrap.venue import Venue

DOOR_KEYS = "door-0", "door-1", "door-2"
"""Hold the addresses of the oldest live members' doors."""

KNOCK_KEY = "door-knock"
"""Holds the ids of the doors that a newcomer cannot reach, to ask them to listen on the network."""

BEAT_S = 1.0
"""How often a newcomer repeats its application."""


def door_id(venue: Venue, address_id: str) -> str:
    """Any user can list the names of sockets, and must not be able to take a door's first."""
    key = venue.published.encode() or venue.secret.value
    return sha256.sign(key, b"door " + address_id.encode()).hex()[:32]
