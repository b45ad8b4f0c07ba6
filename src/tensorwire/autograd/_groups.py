"""What autograd keeps for each communicator."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeAlias

import tensorwire as tw
from tensorwire.codecs import Codec, ErrorFeedback
from tensorwire.lowlevel import Deadline, Wildcard, duplicate, new_lock

Reply: TypeAlias = tuple[tuple[int, object], int, int]
"""The arguments for `isend`: a kind with its body, the peer and the message's id."""
Stream: TypeAlias = tuple[str, SupportsIndex, SupportsIndex]
"""One direction, peer and tag."""
Pattern: TypeAlias = SupportsIndex | Wildcard

_NO_FEEDBACK = ErrorFeedback()  # It stays empty, so threads may share it.


class Arrival:
    """A message on its way from the communicator to the caller of `recv`."""

    status: tw.Status

    def __init__(self, number: int) -> None:
        self.number = number
        self.message: tuple[int, list[int], bool, Any, Any] | None = None


class Groups:
    """The groups and state that serve one communicator."""

    values: tw.Communicator
    gradients: tw.Communicator

    def __init__(self) -> None:
        self.message_ids, self.arrivals = itertools.count(), itertools.count()
        self.unclaimed: dict[int, Arrival] = {}  # Their `recv` raised.
        self.postponed: list[Reply] = []  # There was no memory to send them.
        self._streams: dict[Stream, tuple[Any, ErrorFeedback]] = {}  # Each with its lock.
        self._joining = new_lock()

    def prepare(self, comm: tw.Communicator) -> None:
        if not hasattr(self, "gradients"):
            with self._joining:
                if not hasattr(self, "values"):
                    self.values = duplicate(comm, "tensorwire.autograd values")
                if not hasattr(self, "gradients"):
                    self.gradients = duplicate(comm, "tensorwire.autograd gradients")
        for reply in [*self.postponed]:
            self.gradients.isend(*reply)  # Sending it twice does no harm.
            with contextlib.suppress(ValueError):
                self.postponed.remove(reply)

    def reclaim(self, src: Pattern, tag: Pattern) -> Arrival | None:
        if not self.unclaimed:
            return None
        self.values.probe(src, tag)  # It checks the arguments.
        for number, arrival in sorted(self.unclaimed.copy().items()):
            fits = _fits(src, arrival.status.source) and _fits(tag, arrival.status.tag)
            if fits and number in self.unclaimed:
                del self.unclaimed[number]
                return arrival
        return None

    def with_feedback(
        self,
        codec: Codec | None,
        stream: Stream,
        deadline: Deadline,
        send: Callable[[ErrorFeedback], None],
    ) -> None:
        if codec is None or not codec.error_feedback:
            return send(_NO_FEEDBACK)
        if stream not in self._streams and isinstance(self.values, tw.ServerCommunicator):
            known, present = [*self._streams], self.values.peers | {0}
            for other in known:
                if operator.index(other[1]) not in present:
                    self._streams.pop(other, None)
        lock, feedback = self._streams.setdefault(stream, (new_lock(), ErrorFeedback()))
        shared = "the error feedback of this peer and tag"
        return deadline.call_holding(lock, shared, lambda: send(feedback))


def _fits(wanted: Pattern, actual: int) -> bool:
    return wanted is tw.ANY or operator.index(wanted) == actual


_groups: "weakref.WeakKeyDictionary[tw.Communicator, Groups]" = weakref.WeakKeyDictionary()


def groups_of(comm: tw.Communicator) -> Groups:
    if not isinstance(comm, tw.Communicator):
        raise TypeError(f"the first argument must be a communicator, not a {type(comm).__name__}")
    if comm.closed:
        raise tw.ClosedError("the communicator is closed")
    groups = _groups.get(comm) or _groups.setdefault(comm, Groups())
    groups.prepare(comm)
    return groups
