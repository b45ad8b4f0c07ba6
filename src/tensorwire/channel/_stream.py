"""Messages between two ranks that no interrupt or shortage of memory can drop, repeat or reorder.

A message's tag is its number. So a receive that found no memory can be posted again, and the
messages behind it cannot take its place.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.channel._gate import Pending
from tensorwire.lowlevel import Deadline, begin_step, has_failed, when_dropped

_NO_DEADLINE = Deadline(None)
_A_MOMENT = 1e-6  # A probe raises what a receive would only if it is told to wait.
_LAST_TAG = 2**63 - 1


class Stream:
    """One end. Any thread may send, and one at a time may receive.

    `send`, `send_last` and `pop` take effect in their last step, which the caller's may continue.
    """

    def __init__(self, group: tw.Communicator, posted: int) -> None:
        self.group = group
        self.sent = self.received = 0
        self.ended = False
        self._second_try: int | None = None
        self._other = 1 - group.rank
        self._sending = lowlevel.new_rlock()  # A signal handler may close the stream.
        self._outgoing: collections.deque[tw.Request[None]] = collections.deque()
        # The receive for message n is in place n modulo the length.
        self._incoming: list[Any] = [None] * posted
        # Posted receives would keep the group alive, and the peer would never learn of the drop.
        self._cancelling = when_dropped(map(tw.Request.cancel, filter(None, self._incoming)))

    def post_receives(self) -> None:
        for number, request in enumerate(self._incoming):
            if request is None:
                self._incoming[number] = begin_step(self.group.irecv, self._other, number)

    def send(self, message: object, copy: bool = True) -> None:
        _NO_DEADLINE.call_holding(self._sending, self, lambda: self._post(message, copy=copy))

    def send_last(self, message: object) -> bool:
        """Whether the stream has been ended, now or earlier, before its communicator closed."""
        with contextlib.suppress(tw.ClosedError):
            _NO_DEADLINE.call_holding(self._sending, self, lambda: self._post(message, last=True))
        return self.ended

    def has_news(self) -> bool:
        """Whether the next receive has ended. Any thread may ask."""
        request: tw.Request[Any] | None = self._incoming[self.received % len(self._incoming)]
        return request is not None and request.done()

    def has_message(self) -> bool:
        """Whether `peek` would return or raise at once."""
        return self.has_news() and (not self._post_again() or self.has_news())

    def is_flushed(self) -> bool:
        return all(request.done() for request in [*self._outgoing])

    def peek(self, deadline: Deadline | None) -> Any:
        """The next message, which stays until `pop`. Without a deadline it is an attempt."""
        place = self.received % len(self._incoming)
        while (request := self._incoming[place]) is not None:
            if deadline is None and not request.done():
                raise Pending(request)
            try:
                return request.wait(0 if deadline is None else deadline.left())
            except tw.PeerLostError:
                if self._post_again():
                    continue
                raise
            except MemoryError:
                if not has_failed(request):  # It has its message, and can be asked again.
                    raise
                # The shortage may be over, so each error that is raised follows a second try.
                if self._second_try == self.received:
                    self._second_try = None
                    raise
            self._incoming[place] = begin_step(self.group.irecv, self._other, self.received)
            self._second_try = self.received
        raise tw.ClosedError("regroup() has replaced the communicator")

    def pop(self) -> None:
        posted = len(self._incoming)
        try:
            request = begin_step(self.group.irecv, self._other, self.received + posted)
        except tw.ClosedError:
            if not lowlevel.is_replaced(self.group):
                raise
            request = None  # That message never came.
        self._incoming[self.received % posted] = request
        self.received += 1

    def arrived(self) -> Iterator[Any]:
        """The messages that are here, even behind a gap, in no particular order."""
        for request in filter(None, self._incoming):
            if request.done() and not has_failed(request):
                yield request.wait()

    def has_peer_regrouped(self) -> bool:
        """One that finishes a regroup first leaves the group, which looks like being lost."""
        if not lowlevel.is_replaced(self.group):
            return False
        peer = lowlevel.member_ids(self.group)[self._other]
        return peer in lowlevel.member_ids(lowlevel.latest(self.group))

    def is_peer_regrouping(self) -> bool:
        """Given that the next receive has failed for want of it."""
        return not self.group.closed and self._other not in self.group.lost

    def stop_receiving(self) -> list[tw.Request[None]]:
        """The first half of closing. Returns the sends to wait for, which go on if that is cut."""
        try:
            lowlevel.stop_receiving(self.group)
        except tw.ClosedError:  # In a forked child.
            return []
        return [*self._outgoing]

    def abort(self, late: list[tw.Request[None]]) -> int:
        """The second half. Returns how many of those that were late it has given up."""
        self.group.abort()
        return sum(map(has_failed, late))

    def _post_again(self) -> bool:
        """Receives fail while the peer waits in a regroup, which may leave the job as it was."""
        place = self.received % len(self._incoming)
        if not has_failed(self._incoming[place]):
            return False
        try:
            self.group.probe(self._other, self.received, timeout=_A_MOMENT)
        except tw.Error:
            return False
        self._incoming[place] = begin_step(self.group.irecv, self._other, self.received)
        return True

    def _post(self, message: object, last: bool = False, copy: bool = True) -> None:
        if self.ended:
            raise tw.ClosedError("this end is closed")
        while self._outgoing and self._outgoing[0].done():
            self._outgoing.popleft()
        isend = self.group.isend if copy else functools.partial(self.group.isend, copy=False)
        request = begin_step(isend, message, self._other, self.sent)
        self.sent += 1
        self.ended |= last
        self._outgoing += (request,)


def outlasts(request: tw.Request[None], deadline: Deadline) -> bool:
    try:
        request.wait(deadline.left())
    except tw.Error as error:
        return isinstance(error, tw.TimeoutError)
    return False


def cause_of_regroup(comm: tw.Communicator | None, peer: int) -> int:
    """The rank that a receive from `peer` would name as lost."""
    if comm is not None:
        try:
            comm.probe(peer, _LAST_TAG, timeout=_A_MOMENT)
        except tw.PeerLostError as error:
            return error.rank
        except tw.ClosedError:
            pass
    return peer


class _Opening:
    """The streams of one communicator whose making was cut short. The peer has counted them."""

    def __init__(self) -> None:
        self.lock = lowlevel.new_lock()
        self._groups: dict[tuple[int, str], tw.Communicator] = {}
        self._streams: dict[tuple[int, str], Stream] = {}

    def finish(self, comm: tw.Communicator, peer: int, name: str, posted: int) -> Stream:
        key = peer, name
        if key not in self._groups:
            self._groups[key] = comm.group(sorted([comm.rank, peer]), name)
        if key not in self._streams:
            self._streams[key] = Stream(self._groups[key], posted)
        stream = self._streams[key]
        stream.post_receives()
        del self._groups[key], self._streams[key]
        return stream


_openings: "weakref.WeakKeyDictionary[tw.Communicator, _Opening]" = weakref.WeakKeyDictionary()


def open_stream(comm: tw.Communicator, peer: int, name: str, posted: int) -> Stream:
    """The nth with this name pairs with the peer's nth. A call that raises does not count."""
    opening = _openings.setdefault(comm, _Opening())
    return _NO_DEADLINE.call_holding(
        opening.lock, comm, lambda: opening.finish(comm, peer, name, posted)
    )
