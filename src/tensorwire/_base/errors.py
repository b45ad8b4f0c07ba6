"""The errors that tensorwire raises, besides `ValueError` and `TypeError` for bad arguments."""

import builtins
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorwire._core import Status


class Error(RuntimeError):
    """The base of tensorwire's errors."""


class TimeoutError(Error, builtins.TimeoutError):
    """A call ran out of time. The text says who waited for whom, and what waits unmatched."""


class ClosedError(Error):
    """The communicator is closed, replaced or from before a fork, or the request was cancelled."""


class PeerLostError(Error):
    """The operation needs `rank`, which has exited, closed or stopped answering."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank), self.__dict__


class MismatchError(Error):
    """A message does not fit its buffer, or members disagree on a collective.

    `status` describes the message, which is still waiting. `path` holds the keys and indices that
    lead to the first difference. `sent` and `expected` say what the message and the buffer have
    there, or are `None` for a side that lacks the last key. A collective's has none of these.
    """

    def __init__(
        self,
        message: str,
        status: "Status | None" = None,
        path: tuple[Any, ...] = (),
        sent: str | None = None,
        expected: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.path, self.sent, self.expected = status, path, sent, expected


for _class in (Error, TimeoutError, ClosedError, PeerLostError, MismatchError):
    _class.__module__ = "tensorwire"  # For tracebacks and pickles.
