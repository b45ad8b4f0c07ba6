"""`tw.merge`: the values of many channels, as they become ready.

A channel is either in the line of those worth an attempt, or asleep under a token that its next
message will post. So a value costs the same however many channels are idle. Nothing is taken ahead:
the attempt that takes a value is the last step of the call that returns it.
"""

import collections
import itertools
import os
import select
from collections.abc import Iterable

import tensorwire as tw
from tensorwire.channel import _awaiting
from tensorwire.channel._channel import Channel, T
from tensorwire.channel._end import EndOfChannel
from tensorwire.channel._gate import EVERY_TOKEN, Gate, Pending, tokens
from tensorwire.channel._receiver import Receiver
from tensorwire.lowlevel import DEFAULT, Deadline, Notifier, Timeout, begin_step, is_replaced

# A signal may be delivered to another thread, which leaves this one asleep.
_SIGNAL_SECONDS = 0.05
_MOST_NAMED = 8


class Merge(Receiver[tuple[Channel[T], T]]):
    """What `tw.merge` returns. Threads and tasks may share it."""

    __module__ = "tensorwire"

    def __init__(
        self,
        channels: Iterable[Channel[T]] = (),
        *,
        timeout: Timeout = DEFAULT,
        keep_open: bool = False,
    ) -> None:
        if isinstance(channels, Channel):  # Iterating over it would take its values.
            raise TypeError("merge() takes an iterable of channels, and not a single channel")
        self.last_failed: Channel[T] | None = None
        """The channel that the latest error came from."""
        self._timeout = Deadline(timeout, None if keep_open else 0.0).seconds
        self._follows_channels = timeout is DEFAULT and not keep_open
        self._keeps_open = keep_open
        self._pid = os.getpid()
        self._gate, self._notifier = Gate("this merge"), Notifier()
        self._members: dict[Channel[T], int] = {}  # With the token that each last slept under.
        self._asleep: dict[int, tuple[Channel[T], object]] = {}
        # Only the gate's holder touches these two.
        self._line: collections.OrderedDict[Channel[T], None] = collections.OrderedDict()
        self._cut_short: dict[Channel[T], str] = {}
        for channel in channels:
            self.add(channel)

    @property
    def channels(self) -> tuple[Channel[T], ...]:
        """Those that have not yet been seen to end, in the order in which they were added."""
        return (*self._members,)

    def add(self, channel: Channel[T]) -> None:
        """Take this channel's values too. It never blocks, and wakes a call that waits."""
        if not isinstance(channel, Channel):
            raise TypeError(f"merge() takes channels, not {type(channel).__name__}")
        if channel._end.role == "send":
            raise ValueError(f"only receiving ends can be merged, but {channel} is used to send")
        if self._follows_channels and self._timeout is not None:
            its = channel._end.stream.group.timeout
            self._timeout = None if its is None else max(self._timeout, its)
        token = next(tokens)
        begin_step(self._notifier.post, token)
        if channel not in self._members:
            self._asleep[token] = channel, None
            self._members[channel] = token

    def discard(self, channel: Channel[T]) -> None:
        """Stop taking this channel's values, if it is here. It stays open, and keeps them."""
        begin_step(self._notifier.post, next(tokens))
        if channel in self._members:
            token = self._members[channel]
            del self._members[channel]
            if token in self._asleep:
                del self._asleep[token]

    def seal(self) -> None:
        """Undo `keep_open`, so that the merge ends once its channels have."""
        begin_step(self._notifier.post, next(tokens))
        self._keeps_open = False

    def recv(self, *, timeout: Timeout = DEFAULT) -> tuple[Channel[T], T]:
        """The next channel and its value. At the end it raises as a channel's `recv` does."""
        self._refuse_if_forked()
        return self._gate.call(self._take, Deadline(timeout, self._timeout))

    async def arecv(self, *, timeout: Timeout = DEFAULT) -> tuple[Channel[T], T]:
        """`recv` for asyncio. If it is cancelled, it has taken nothing."""
        self._refuse_if_forked()
        return await _awaiting.call(self._gate, self._take, Deadline(timeout, self._timeout))

    def __repr__(self) -> str:
        return f"<merge of {len(self._members)} channels>"

    def _refuse_if_forked(self) -> None:
        """A child shares the notifier's descriptor, and would take its parent's wake-ups."""
        if os.getpid() != self._pid:
            raise tw.ClosedError("a forked child cannot receive from its parent's merge")

    def _take(self, deadline: Deadline | None) -> tuple[Channel[T], T]:
        is_last_look = False
        while True:
            self._wake_the_notified()
            self._report_cut_short()
            while self._line:
                if (taken := self._attempt(next(iter(self._line)))) is not None:
                    return taken
            self._report_cut_short()
            if not self._members and not self._keeps_open:
                raise EndOfChannel("every channel of this merge has ended")
            if deadline is None:
                raise Pending(self._notifier)
            if is_last_look:
                raise self._timed_out(deadline)
            if is_last_look := deadline.has_passed():
                for channel in self.channels:  # What is on its link has arrived, too.
                    channel._end.stream.has_news()
            else:
                self._sleep(deadline.left())
                self._refuse_if_forked()  # A signal's handler may have forked.

    def _wake_the_notified(self) -> None:
        try:
            if posted := self._notifier.take():
                self._line_up([*self._asleep] if EVERY_TOKEN in posted else posted)
        except BaseException:
            self._notifier.post(EVERY_TOKEN)
            raise

    def _line_up(self, posted: list[int]) -> None:
        self._gate.note_change()  # A task that sleeps on the notifier may have missed them.
        for token in posted:
            if token in self._asleep:
                self._line[self._asleep[token][0]] = None
                del self._asleep[token]

    def _attempt(self, channel: Channel[T]) -> tuple[Channel[T], T] | None:
        """Whatever comes of it, the channel goes to the back of the line, or leaves it."""
        end, seen = channel._end, channel._end.gate.changes
        self._line.move_to_end(channel)
        if channel not in self._members or end.has_left:
            self._drop(channel)
            return None
        try:
            return channel, end.gate.call(end.take, None)
        except Pending as pending:
            token = next(tokens)
            watching = end.gate.watch(pending.cause, seen, self._notifier, token)
            if channel in self._members:
                self._members[channel], self._asleep[token] = token, (channel, watching)
            del self._line[channel]
        except EndOfChannel:
            self._drop(channel)
        except tw.ClosedError as error:
            if end.has_left:
                self._drop(channel)
            else:
                self._cut_short[channel] = str(error)
                del self._line[channel]
        except Exception as error:
            # Any other error is about one value, which stays for the channel's next turn.
            if isinstance(error, tw.PeerLostError) or end.has_clashed or end.role == "send":
                self._drop(channel)
            self.last_failed = channel
            raise
        return None

    def _report_cut_short(self) -> None:
        """For a channel whose communicator has closed, once a regroup's leftovers are all taken."""
        if not self._cut_short or any(is_replaced(one._end.stream.group) for one in self._line):
            return
        for channel, text in [*self._cut_short.items()]:
            error = tw.ClosedError(f"{text}: its communicator was closed or replaced")
            is_news = channel in self._members and not channel._end.has_left
            self._drop(channel)
            if is_news:
                self.last_failed = channel
                try:
                    raise error
                finally:
                    del error  # A cycle through this frame would keep the channels open.

    def _drop(self, channel: Channel[T]) -> None:
        """One step, so that an error is raised if and only if its channel has left."""
        if channel in self._members:
            del self._members[channel]
        if channel in self._line:
            del self._line[channel]
        if channel in self._cut_short:
            del self._cut_short[channel]

    def _sleep(self, seconds: float | None) -> None:
        poller = select.poll()
        poller.register(self._notifier.fileno(), select.POLLIN)
        poller.poll(1000 * (_SIGNAL_SECONDS if seconds is None else min(seconds, _SIGNAL_SECONDS)))

    def _timed_out(self, deadline: Deadline) -> Exception:
        channels = self.channels
        names = ", ".join(map(repr, itertools.islice(channels, _MOST_NAMED)))
        if len(channels) > _MOST_NAMED:
            names += f" and {len(channels) - _MOST_NAMED} more"
        aim = f"a value from any of {names}" if channels else "a channel to be added"
        return tw.TimeoutError(f"a merge timed out after {deadline.seconds:g} s, waiting for {aim}")


def merge(
    channels: Iterable[Channel[T]] = (), *, timeout: Timeout = DEFAULT, keep_open: bool = False
) -> Merge[T]:
    """Yield `(channel, value)` from whichever is ready, under `for` or `async for`, until all end.

    Ready channels take turns. One whose sender failed raises `tw.PeerLostError` once, and iterating
    again goes on with the rest. Each wait lasts up to `timeout`, by default the longest of the
    channels'. With `keep_open` it also waits while it has no channel, for `add` or `seal`, and by
    default without a limit.
    """
    return Merge(channels, timeout=timeout, keep_open=keep_open)
