"""How a server gets by when memory is short."""

import mmap
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tensorwire.lowlevel import leaves
from tensorwire.params import _protocol as protocol

T = TypeVar("T")

RETRY_SECONDS = 0.02
# 5 s of pauses. Counted, since reading a clock needs memory, and an int up to 256 does not.
_MOST_RETRIES = 250
_RESERVE_BYTES = 8 << 20
_SMALL_BYTES = 4 << 10


class Reserve:
    """Address space that is given up in a shortage, so that a full server can still be emptied."""

    def __init__(self) -> None:
        self.mapping: mmap.mmap | None = None
        self.regain()

    def give_up(self) -> None:
        self.mapping = None

    def regain(self) -> bool:
        try:
            self.mapping = mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE)
        except (OSError, MemoryError):
            return False
        return True

    def retry(self, call: Callable[..., T], *arguments: Any) -> T:
        """For what it is too late to refuse. A shortage that does not pass ends the server."""
        retries = 0
        while True:
            try:
                return call(*arguments)
            except Exception as error:
                if not protocol.is_shortage(error) or retries == _MOST_RETRIES:
                    raise
                self.give_up()
            retries += 1
            time.sleep(RETRY_SECONDS)


def is_small(value: Any) -> bool:
    return _nbytes(value) <= _SMALL_BYTES


def _nbytes(value: Any) -> int:
    total = 0
    for _, leaf in leaves(value):
        if isinstance(leaf, set | frozenset):
            total += _nbytes([*leaf])
        elif isinstance(leaf, str | bytes | bytearray):
            total += len(leaf)
        else:
            total += getattr(leaf, "nbytes", 8)
    return total
