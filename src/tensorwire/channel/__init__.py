"""`tw.Channel`: a one-way stream of values with back-pressure and a definite end.

Each end sends `(kind, body)` to the other. Which end sends values is settled by their first calls.
The receiver sends `_RECEIVING`, and then `_TAKEN` for each value. So all progress follows from how
much the stream has sent and received, and a call takes effect in its last step or not at all.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Self, SupportsIndex

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.channel._stream import open_stream
from tensorwire.codecs import Codec, ErrorFeedback, checked, decode
from tensorwire.lowlevel import DEFAULT, Deadline, Timeout, is_replaced

_VALUE, _ENCODED, _RECEIVING, _TAKEN, _CLOSED, _FAILED = range(6)
_MOST_POSTED = 64


class EndOfChannel(tw.ClosedError, EOFError):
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
        comm: tw.Communicator,
        peer: SupportsIndex,
        tag: SupportsIndex = 0,
        depth: SupportsIndex = 2,
        codec: Codec | None = None,
    ) -> None:
        self._rank = comm.rank
        self._peer = lowlevel.checked_integer("peer", peer, 0, comm.size - 1)
        if self._peer == comm.rank:
            raise ValueError(f"a channel joins two ranks, but {peer} is this rank")
        self._tag = lowlevel.checked_integer("tag", tag, 0, 2**63 - 1)
        self._depth = lowlevel.checked_integer("depth", depth, 1, 2**63 - 1)
        self._codecs = checked(codec)
        self._feedback = ErrorFeedback()
        self._role: str | None = None
        self._finished = self._told_of_loss = False
        self._lock = lowlevel.new_lock()
        name, posted = f"tensorwire.channel {self._tag}", min(self._depth + 1, _MOST_POSTED)
        self._stream = open_stream(comm, self._peer, name, posted)

    def send(self, value: object, *, timeout: Timeout = DEFAULT) -> None:
        """Send a value, which may be changed as soon as this returns.

        It waits while `depth` values are untaken. If it raises, nothing has been sent. It raises
        `tw.ClosedError` if the receiver has closed, and `tw.PeerLostError` if it has failed.
        """
        deadline = Deadline(timeout, self._stream.group.timeout)
        deadline.call_holding(self._lock, self, lambda: self._give(value, deadline))

    def recv(self, *, timeout: Timeout = DEFAULT) -> Any:
        """The next value. After the last, it raises a `tw.ClosedError` that is also an `EOFError`.

        If the sender failed instead of closing, it raises `tw.PeerLostError` once what had arrived
        has been received. A timeout, an interrupt or a `MemoryError` loses nothing.
        """
        deadline = Deadline(timeout, self._stream.group.timeout)
        return deadline.call_holding(self._lock, self, lambda: self._take(deadline))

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
        After an interrupt the values are still on their way, and closing again waits for them.
        """
        if self._finished or not self._stream.send_last((_CLOSED, None)):
            return
        try:
            if self._role == "send":
                self._report_untaken()
        except (tw.PeerLostError, tw.MismatchError):
            self._abandon()
            raise
        if undelivered := self._stream.close():
            seconds = self._stream.group.timeout
            text = f"{self} closed after {seconds:g} s with {undelivered} messages undelivered"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        self._finished = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not lowlevel.is_failure(error):
            self.close()
        elif not self._finished and self._stream.send_last((_FAILED, repr(error)[:1000])):
            self._abandon()

    def __repr__(self) -> str:
        return f"<channel between ranks {self._rank} and {self._peer}, tag {self._tag}>"

    @property
    def _untaken(self) -> int:
        """How many of the values that this end has sent."""
        values = self._stream.sent - self._stream.ended
        return values - max(self._stream.received - 1, 0)

    def _give(self, value: object, deadline: Deadline) -> None:
        self._act_as("send")
        while self._untaken >= self._depth or self._stream.has_message():
            self._read_receiver(deadline)
        kind, remainders = _VALUE, None
        if self._codecs:
            kind, (value, remainders) = _ENCODED, self._feedback.encode(value, self._codecs[0])
        try:
            self._stream.send((kind, lowlevel.copy_tree(value, self._stream.group)))
        except tw.ClosedError:
            raise self._closed() from None
        if remainders:
            self._feedback.held_back |= remainders

    def _take(self, deadline: Deadline) -> Any:
        self._act_as("receive")
        stream = self._stream
        answers = not is_replaced(stream.group)
        if answers and stream.sent == 0:
            stream.send((_RECEIVING, None))
        kind, body = self._peek(deadline, "for a value")
        if kind == _RECEIVING:
            raise self._same_role()
        if kind == _CLOSED:
            raise EndOfChannel(f"{self} has ended: rank {self._peer} closed it")
        value = decode(body, *self._codecs, repeatable=True) if kind == _ENCODED else body
        try:
            # An interrupted call may have sent it.
            if answers and stream.sent <= stream.received + 1:
                stream.send((_TAKEN, None))
            stream.pop()
        except tw.ClosedError:
            raise self._closed() from None
        return value

    def _act_as(self, role: str) -> None:
        group = self._stream.group
        # What had arrived before a regroup can still be taken.
        if self._stream.ended or (group.closed and (role == "send" or not is_replaced(group))):
            raise self._closed()
        if self._role not in (None, role):
            raise ValueError(f"{self} is one-way, and this end is used to {self._role}")
        self._role = role

    def _peek(self, deadline: Deadline, aim: str) -> tuple[int, Any]:
        """The peer's next message. Its last is never popped, so every call sees it."""
        try:
            kind, body = self._stream.peek(deadline)
        except tw.TimeoutError:
            raise tw.TimeoutError(
                f"rank {self._rank} timed out after {deadline.seconds:g} s on {self}, waiting {aim}"
            ) from None
        except tw.PeerLostError:
            raise self._lost(self._how_it_left()) from None
        except tw.ClosedError:
            raise self._closed() from None
        if kind == _FAILED:
            raise self._lost(f"failed with {body}")
        return kind, body

    def _how_it_left(self) -> str:
        """When the peer's next message will never come."""
        for kind, body in self._stream.arrived():
            if kind == _FAILED:
                return f"failed with {body}, and gave up on values that had not arrived"
            if kind == _CLOSED:
                return "gave up on values that had not arrived when it closed"
        return "was lost, or dropped its end without closing it"

    def _read_receiver(self, deadline: Deadline) -> None:
        kind, _ = self._peek(
            deadline, f"for rank {self._peer} to take one of {self._untaken} values"
        )
        if kind in (_VALUE, _ENCODED):
            raise self._same_role()
        if kind == _CLOSED:
            raise tw.ClosedError(f"cannot send on {self}: rank {self._peer} has closed it")
        self._stream.pop()

    def _report_untaken(self) -> None:
        def read_all() -> None:
            while self._untaken and not self._told_of_loss and self._stream.has_message():
                self._read_receiver(now)

        now = Deadline(0)
        # The time runs out if another thread has the lock, and that thread is told instead.
        with contextlib.suppress(tw.ClosedError, tw.TimeoutError):
            now.call_holding(self._lock, self, read_all)

    def _abandon(self) -> None:
        lowlevel.close_after_failure(self._stream.group)
        self._finished = True

    def _closed(self) -> Exception:
        return tw.ClosedError(f"{self} is closed")

    def _lost(self, how: str) -> Exception:
        self._told_of_loss = True
        return tw.PeerLostError(f"{self} is broken: rank {self._peer} {how}", self._peer)

    def _same_role(self) -> Exception:
        return tw.MismatchError(
            f"both ends of {self} are used to {self._role}; give each direction a tag of its own"
        )
