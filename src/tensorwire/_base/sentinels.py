"""Arguments that stand for no particular value. The native module knows them by identity."""

import enum
from typing import Final, TypeAlias


class Wildcard(enum.Enum):
    """The type of `tw.ANY`."""

    ANY = enum.auto()

    def __repr__(self) -> str:
        return "ANY"

    __str__ = __repr__


class Default(enum.Enum):
    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "<the communicator's>"


ANY: Final = Wildcard.ANY
"""Any source, or any tag."""

DEFAULT: Final = Default.DEFAULT
"""A `timeout` that was left out."""

Timeout: TypeAlias = float | Default | None
"""Seconds, or None for no limit."""
