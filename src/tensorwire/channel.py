"""`tw.Channel`: a one-way stream of values with back-pressure and a definite end.

Each end sends the other a stream of `(word, number, body)`. Which end sends values is settled by
their first calls, so both keep receives posted from the start.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Self, SupportsIndex

from tensorwire import _errors, _lifetime
from tensorwire._communicator import Communicator
from tensorwire._core import Request
from tensorwire._patterns.deadline import Deadline, Timeout
from tensorwire._sentinels import DEFAULT
from tensorwire.codecs import Codec, _messages
from tensorwire.codecs._base import checked_count

_VALUE, _ENCODED, _RECEIVING, _TAKEN, _CLOSED, _FAILED = range(6)
_MOST_POSTED = 64


class EndOfChannel(_errors.ClosedError, EOFError):
    """The sender has closed the channel, and every value has been received."""


class Channel:
    """One end of a one-way stream of values between this rank and `peer`.

    Both ranks make one with the same `tag`, and the nth of one pairs with the nth of the other. One
    end only sends, and the other only receives. Up to `depth` values that the receiver has not yet
    taken move in the background. The sender's `codec` compresses them; the receiver needs it only
    if it is not built in.

        with tw.Channel(comm, 1) as out:        with tw.Channel(comm, 0) as batches:
            for batch in loader:                    for batch in batches:
                out.send(batch)                         ...
    """

    __module__ = "tensorwire"

    def __init__(
        self,
        comm: Communicator,
        peer: SupportsIndex,
        tag: SupportsIndex = 0,
        depth: SupportsIndex = 2,
        codec: Codec | None = None,
    ) -> None:
        self._rank = comm.rank
        self._peer = checked_count("peer", peer, 0, comm.size - 1)
        if self._peer == comm.rank:
            raise ValueError(f"a channel joins two ranks, but {peer} is this rank")
        self._tag = checked_count("tag", tag, 0, 2**63 - 1)
        self._depth = checked_count("depth", depth, 1, 2**63 - 1)
        self._codecs = _messages.checked([] if codec is None else [codec])
        self._remainders: _messages.Remainders = {}
        self._group = comm.group(sorted([comm.rank, self._peer]), f"tensorwire.channel {self._tag}")
        self._other = 1 - self._group.rank
        self._copier = self._group.group([self._group.rank])
        self._role: str | None = None
        self._sent = self._taken = 0
        self._closed = self._told_of_loss = False
        self._turn = threading.Lock()
        self._posting = threading.Lock()  # So that no value can follow the end.
        self._incoming = collections.deque(
            self._group.irecv(self._other) for _ in range(min(self._depth + 1, _MOST_POSTED))
        )
        # Posted receives would keep the group alive, and the peer would never learn of the drop.
        weakref.finalize(self, _cancel, self._incoming).atexit = False

    def send(self, value: object, *, timeout: Timeout = DEFAULT) -> None:
        """Send a value, which may be changed as soon as this returns.

        It waits while `depth` values are untaken. After a timeout nothing has been sent. It raises
        `tw.ClosedError` if the receiver has closed, and `tw.PeerLostError` if it has failed.
        """
        deadline = Deadline(timeout, self._group.timeout)
        with deadline.holding(self._turn, self):
            self._act_as("send")
            while self._sent - self._taken >= self._depth or self._incoming[0].done():
                self._hear_receiver(deadline)
            word = _VALUE
            remainders: _messages.Remainders = {}
            if self._codecs:
                word = _ENCODED
                value, remainders = _messages.encode(value, self._codecs[0], self._remainders)
            # A message to oneself is a checked copy of any value, in recycled memory.
            copy = self._copier.sendrecv(value, 0, 0, timeout=None)
            with self._posting:
                self._check_open()
                self._group.isend((word, self._sent, copy), self._other)
                self._sent += 1
            self._remainders |= remainders

    def recv(self, *, timeout: Timeout = DEFAULT) -> Any:
        """The next value. After the last, it raises a `tw.ClosedError` that is also an `EOFError`.

        If the sender failed instead of closing, it raises `tw.PeerLostError` once what had arrived
        has been received. A timeout loses nothing.
        """
        deadline = Deadline(timeout, self._group.timeout)
        with deadline.holding(self._turn, self):
            if self._act_as("receive"):
                self._group.isend((_RECEIVING, 0, None), self._other)
            word, number, body = self._peek(deadline, "for a value")
            if word == _RECEIVING:
                raise self._same_role()
            if number != self._taken:
                raise self._lost("gave up on values that had not arrived when it closed")
            if word == _CLOSED:
                raise EndOfChannel(f"{self} has ended: rank {self._peer} closed it")
            value = _messages.decode(body, *self._codecs) if word == _ENCODED else body
            self._taken += 1
            self._pop()
            with contextlib.suppress(_errors.ClosedError):
                self._group.isend((_TAKEN, self._taken, None), self._other)
            return value

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except EndOfChannel:
            raise StopIteration from None

    def close(self) -> None:
        """End the receiver's loop, or tell the sender to stop. Closing again does nothing.

        The sender waits until its values have reached the receiver's process. It raises
        `tw.PeerLostError` if the receiver is known to have failed without taking them all.
        """
        if not self._say_last(_CLOSED, None):
            return
        with self._group:
            if self._role == "send" and self._turn.acquire(blocking=False):
                try:
                    self._report_untaken()
                finally:
                    self._turn.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not _lifetime.is_failure(error):
            self.close()
        elif self._say_last(_FAILED, repr(error)[:1000]):
            self._group.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<channel between ranks {self._rank} and {self._peer}, tag {self._tag}>"

    def _check_open(self) -> None:
        if self._closed or self._group.closed:
            raise _errors.ClosedError(f"{self} is closed")

    def _act_as(self, role: str) -> bool:
        """Whether this call settled the role."""
        self._check_open()
        if self._role not in (None, role):
            raise ValueError(f"{self} is one-way, and this end is used to {self._role}")
        first, self._role = self._role is None, role
        return first

    def _peek(self, deadline: Deadline, aim: str) -> tuple[int, int, Any]:
        """The peer's next word. It stays until `_pop`, so a last word is heard by every call."""
        try:
            word, number, body = self._incoming[0].wait(deadline.left())
        except _errors.TimeoutError:
            raise _errors.TimeoutError(
                f"rank {self._rank} timed out after {deadline.seconds:g} s on {self}, waiting {aim}"
            ) from None
        except _errors.PeerLostError:
            raise self._lost("was lost, or dropped its end without closing it") from None
        except _errors.ClosedError:
            raise _errors.ClosedError(f"{self} is closed") from None
        if word == _FAILED:
            raise self._lost(f"failed with {body}")
        return word, number, body

    def _pop(self) -> None:
        with contextlib.suppress(_errors.ClosedError):  # The next call says so.
            self._incoming.append(self._group.irecv(self._other))
        self._incoming.popleft()

    def _hear_receiver(self, deadline: Deadline) -> None:
        aim = f"for rank {self._peer} to take one of {self._sent - self._taken} values"
        word, number, _ = self._peek(deadline, aim)
        if word in (_VALUE, _ENCODED):
            raise self._same_role()
        if word == _CLOSED:
            raise _errors.ClosedError(f"cannot send on {self}: rank {self._peer} has closed it")
        self._taken = max(self._taken, number)
        self._pop()
        if not self._incoming:
            self._check_open()

    def _report_untaken(self) -> None:
        with contextlib.suppress(_errors.ClosedError):
            while self._taken < self._sent and not self._told_of_loss and self._incoming[0].done():
                self._hear_receiver(Deadline(0, None))

    def _say_last(self, word: int, body: str | None) -> bool:
        with self._posting:
            if self._closed or self._group.closed:
                return False
            self._closed = True
            self._group.isend((word, self._sent, body), self._other)
            return True

    def _lost(self, how: str) -> Exception:
        self._told_of_loss = True
        return _errors.PeerLostError(f"{self} is broken: rank {self._peer} {how}", self._peer)

    def _same_role(self) -> Exception:
        return _errors.MismatchError(
            f"both ends of {self} are used to {self._role}; give each direction a tag of its own"
        )


def _cancel(requests: Iterable[Request[Any]]) -> None:
    with contextlib.suppress(_errors.ClosedError):  # In a forked child.
        for request in requests:
            request.cancel()
