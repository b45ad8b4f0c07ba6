"""The protocol between a channel's two ends.

Each end sends `(kind, body)` to the other. Which end sends values is settled by their first calls.
The receiver sends `_RECEIVING`, and then `_TAKEN` for each value. So all progress follows from how
much the stream has sent and received, and a call takes effect in its last step or not at all.
"""

import contextlib
import weakref
from typing import Any

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.channel._gate import Gate, Pending
from tensorwire.channel._stream import Stream, cause_of_regroup
from tensorwire.codecs import Codec, ErrorFeedback, decode, describe
from tensorwire.lowlevel import Deadline, is_replaced, without_building

_VALUE, _ENCODED, _RECEIVING, _TAKEN, _CLOSED, _FAILED = range(6)


class EndOfChannel(tw.ClosedError, EOFError):
    """The sender has closed the channel, and every value has been received."""

    __module__ = "tensorwire.channel"


class End:
    """One of the two. `give` and `take` are called through its gate."""

    stream: Stream  # Opened last, since a channel whose making raises does not count.

    def __init__(
        self, comm: tw.Communicator, peer: int, tag: int, depth: int, codecs: list[Codec]
    ) -> None:
        self.name = f"<channel between ranks {comm.rank} and {peer}, tag {tag}>"
        self.gate = Gate(self.name)
        self.role: str | None = None
        self.has_left = self.has_clashed = self.has_lost_peer = False
        self._comm = weakref.ref(comm)
        self._rank, self._peer, self._depth, self._codecs = comm.rank, peer, depth, codecs
        # A codec of the user's may keep what it returns, so that cannot be given away.
        self._must_copy = any(describe(codec)[1] is None for codec in codecs)
        self._feedback = ErrorFeedback()

    def give(self, value: object, copy: bool, deadline: Deadline | None) -> None:
        self._act_as("send")
        while self._untaken >= self._depth or self.stream.has_message():
            self._read_receiver(deadline)
        kind, remainders = _VALUE, None
        if self._codecs:
            kind, (value, remainders) = _ENCODED, self._feedback.encode(value, self._codecs[0])
        try:
            if copy or self._must_copy:
                value = without_building(lowlevel.copy_tree, value, self.stream.group)
                self.stream.send((kind, value))
            else:
                self._give_away(kind, value)
        except tw.ClosedError:
            raise self._closed() from None
        if remainders:
            self._feedback.held_back |= remainders

    def take(self, deadline: Deadline | None) -> Any:
        self._act_as("receive")
        stream = self.stream
        answers = not is_replaced(stream.group)
        if answers and stream.sent == 0:
            stream.send((_RECEIVING, None))
        kind, body = self._peek(deadline)
        if kind == _RECEIVING:
            raise self._same_role()
        if kind == _CLOSED:
            raise EndOfChannel(f"{self.name} has ended: rank {self._peer} closed it")
        value = decode(body, *self._codecs, repeatable=True) if kind == _ENCODED else body
        try:
            # An interrupted call may have sent it.
            if answers and stream.sent <= stream.received + 1:
                stream.send((_TAKEN, None))
            stream.pop()
        except tw.ClosedError:
            raise self._closed() from None
        return value

    def leave(self, failure: BaseException | None) -> bool:
        """Tell the peer, once. False if the communicator had closed first."""
        last = (_CLOSED, None) if failure is None else (_FAILED, repr(failure)[:1000])
        self.has_left = True
        told = self.stream.send_last(last)
        self.gate.note_change()
        return told

    def report_untaken(self) -> None:
        """Raise if the receiver is known to have failed without taking every value."""
        # If another thread holds the gate, that one is told instead.
        if self.role == "send":
            with contextlib.suppress(tw.ClosedError, Pending):
                self.gate.call(self._read_what_came, None)

    @property
    def _untaken(self) -> int:
        """How many of the values that this end has sent."""
        values = self.stream.sent - self.stream.ended
        return values - max(self.stream.received - 1, 0)

    def _give_away(self, kind: int, value: object) -> None:
        try:
            self.stream.send((kind, value), copy=False)
        except (TypeError, ValueError) as error:
            # A refusal's path leads through the pair, which the user never saw.
            if getattr(error, "path", ())[:1] == (1,):
                error.args = (str(error).replace("value[1]", "value", 1),)
                vars(error)["path"] = vars(error)["path"][1:]
            raise

    def _act_as(self, role: str) -> None:
        group = self.stream.group
        # What had arrived before a regroup can still be taken.
        if self.stream.ended or (group.closed and (role == "send" or not is_replaced(group))):
            raise self._closed()
        if self.role not in (None, role):
            raise ValueError(f"{self.name} is one-way, and this end is used to {self.role}")
        self.role = role

    def _peek(self, deadline: Deadline | None) -> tuple[int, Any]:
        """The peer's next message. Its last is never popped, so every call sees it."""
        try:
            kind, body = self.stream.peek(deadline)
        except tw.TimeoutError:
            if deadline is None:
                raise
            raise self._timed_out(deadline) from None
        except tw.PeerLostError:
            raise self._departure() from None
        except tw.ClosedError:
            raise self._closed() from None
        except tw.MismatchError as error:
            raise self._unbuilt(error) from error.__cause__
        if kind == _FAILED:
            raise self._lost(f"failed with {body}")
        return kind, body

    def _departure(self) -> Exception:
        """When the peer's next message will never come, or not before this rank regroups too."""
        if self.stream.is_peer_regrouping():
            lost = cause_of_regroup(self._comm(), self._peer)
            who = "another rank" if lost == self._peer else f"rank {lost}"
            text = (
                f"{self.name} is held up: {who} was lost, and rank {self._peer} waits in regroup()"
            )
            return tw.PeerLostError(text, lost)
        for kind, body in without_building(lambda: [*self.stream.arrived()]):
            if kind == _FAILED:
                return self._lost(f"failed with {body}, and gave up on values that had not arrived")
            if kind == _CLOSED:
                return self._lost("gave up on values that had not arrived when it closed")
        if self.stream.has_peer_regrouped():
            return self._closed()
        return self._lost("was lost, or dropped its end without closing it")

    def _read_receiver(self, deadline: Deadline | None) -> None:
        if self.stream.received:
            kind, _ = self._peek(deadline)
        else:  # The peer's first message is a value if it sends too.
            kind, _ = without_building(self._peek, deadline)
        if kind in (_VALUE, _ENCODED):
            raise self._same_role()
        if kind == _CLOSED:
            raise tw.ClosedError(f"cannot send on {self.name}: rank {self._peer} has closed it")
        self.stream.pop()

    def _read_what_came(self, deadline: Deadline | None) -> None:
        while self._untaken and not self.has_lost_peer and self.stream.has_message():
            self._read_receiver(deadline)

    def _timed_out(self, deadline: Deadline) -> Exception:
        aim = "a value"
        if self.role == "send":
            aim = f"rank {self._peer} to take one of {self._untaken} values"
        return tw.TimeoutError(
            f"rank {self._rank} timed out after {deadline.seconds:g} s on {self.name}, "
            f"waiting for {aim}"
        )

    def _unbuilt(self, error: tw.MismatchError) -> Exception:
        cause = str(error).partition(". The message from rank")[0]  # Its rank and tag are private.
        return tw.MismatchError(
            f"{cause}. The value stays in {self.name}: "
            "receive it inside `with tw.as_unregistered():` to get its parts."
        )

    def _closed(self) -> Exception:
        return tw.ClosedError(f"{self.name} is closed")

    def _lost(self, how: str) -> Exception:
        self.has_lost_peer = True
        return tw.PeerLostError(f"{self.name} is broken: rank {self._peer} {how}", self._peer)

    def _same_role(self) -> Exception:
        self.has_clashed = True
        return tw.MismatchError(
            f"both ends of {self.name} are used to {self.role}; "
            "give each direction a tag of its own"
        )
