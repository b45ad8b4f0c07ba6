"""Messages between two ranks that no interrupt or shortage of memory can drop, repeat or reorder.

A message's tag is its number. So a receive that found no memory can be posted again, and the
messages behind it cannot take its place.
"""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import Deadline, begin_step, has_failed, when_dropped

_NO_DEADLINE = Deadline(None)


class Stream:
    """One end. Any thread may send, and one at a time may receive.

    `send`, `send_last` and `pop` take effect in their last step, which the caller's may continue.
    """

    def __init__(self, group: tw.Communicator, posted: int) -> None:
        self.group = group
        self.sent = self.received = 0
        self.ended = False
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

    def send(self, message: object) -> None:
        _NO_DEADLINE.call_holding(self._sending, self, lambda: self._post(message, last=False))

    def send_last(self, message: object) -> bool:
        """Whether the stream has been ended, now or earlier, before its communicator closed."""
        with contextlib.suppress(tw.ClosedError):
            _NO_DEADLINE.call_holding(self._sending, self, lambda: self._post(message, last=True))
        return self.ended

    def has_message(self) -> bool:
        request: tw.Request[Any] | None = self._incoming[self.received % len(self._incoming)]
        return request is not None and request.done()

    def peek(self, deadline: Deadline) -> Any:
        """The next message, which stays until `pop`."""
        place = self.received % len(self._incoming)
        if self._incoming[place] is None:
            raise tw.ClosedError("regroup() has replaced the communicator")
        try:
            return self._incoming[place].wait(deadline.left())
        except MemoryError:
            if not has_failed(self._incoming[place]):  # It has its message, and can be asked again.
                raise
        self._incoming[place] = begin_step(self.group.irecv, self._other, self.received)
        return self._incoming[place].wait(deadline.left())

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

    def close(self) -> int:
        """Like closing the group, except that an interrupt leaves the messages on their way.

        Returns how many were still undelivered when the group's timeout ran out.
        """
        deadline, late = Deadline(self.group.timeout), []
        with contextlib.suppress(tw.ClosedError):  # In a forked child.
            lowlevel.stop_receiving(self.group)
            late = [request for request in [*self._outgoing] if _outlasts(request, deadline)]
            self.group.abort()
        return sum(map(has_failed, late))

    def _post(self, message: object, last: bool) -> None:
        if self.ended:
            raise tw.ClosedError("this end is closed")
        while self._outgoing and self._outgoing[0].done():
            self._outgoing.popleft()
        request = begin_step(self.group.isend, message, self._other, self.sent)
        self.sent += 1
        self.ended |= last
        self._outgoing += (request,)


def _outlasts(request: tw.Request[None], deadline: Deadline) -> bool:
    try:
        request.wait(deadline.left())
    except tw.Error as error:
        return isinstance(error, tw.TimeoutError)
    return False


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
