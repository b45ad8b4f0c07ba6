"""A channel's calls, blocking and awaited."""

import warnings
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.channel import _awaiting
from tensorwire.channel._end import End
from tensorwire.channel._receiver import Receiver
from tensorwire.channel._stream import open_stream, outlasts
from tensorwire.codecs import Codec, checked
from tensorwire.lowlevel import DEFAULT, Deadline, Timeout

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)  # So a plain `Channel` needs no annotation.
else:
    from typing import TypeVar

    T = TypeVar("T")

_MOST_POSTED = 64
_CLOSE_SECONDS_AFTER_FAILURE = 1.0


class Channel(Receiver[T]):
    """One end of a one-way stream of values between this rank and `peer`.

    Both ranks make one with the same `tag`, and the nth of one pairs with the nth of the other. One
    end only sends, and the other only receives. Up to `depth` values that the receiver has not yet
    taken move in the background. The sender's `codec` compresses them; the receiver needs it only
    if it is not built in. `Channel[T]` tells a type checker what the values are.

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
        peer = lowlevel.checked_integer("peer", peer, 0, comm.size - 1)
        if peer == comm.rank:
            raise ValueError(f"a channel joins two ranks, but {peer} is this rank")
        tag = lowlevel.checked_integer("tag", tag, 0, 2**63 - 1)
        depth = lowlevel.checked_integer("depth", depth, 1, 2**63 - 1)
        self._end = End(comm, peer, tag, depth, checked(codec))
        self._peer, self._finished = peer, False
        name, posted = f"tensorwire.channel {tag}", min(depth + 1, _MOST_POSTED)
        self._stream = self._end.stream = open_stream(comm, peer, name, posted)

    @property
    def peer(self) -> int:
        """The rank at the other end."""
        return self._peer

    def send(self, value: T, *, timeout: Timeout = DEFAULT, copy: bool = True) -> None:
        """Send a value, which may be changed as soon as this returns.

        With `copy=False` its arrays are given away instead, and those from `tw.empty` change hands.
        It waits while `depth` values are untaken. If it raises, nothing has been sent. It raises
        `tw.ClosedError` if the receiver has closed, and `tw.PeerLostError` if it has failed.
        """
        end, deadline = self._end, Deadline(timeout, self._stream.group.timeout)
        end.gate.call(lambda limit: end.give(value, copy, limit), deadline)

    async def asend(self, value: T, *, timeout: Timeout = DEFAULT, copy: bool = True) -> None:
        """`send` for asyncio. If it is cancelled, nothing has been sent."""
        end, deadline = self._end, Deadline(timeout, self._stream.group.timeout)
        await _awaiting.call(end.gate, lambda limit: end.give(value, copy, limit), deadline)

    def recv(self, *, timeout: Timeout = DEFAULT) -> T:
        """The next value. After the last, it raises a `tw.ClosedError` that is also an `EOFError`.

        If the sender failed instead of closing, it raises `tw.PeerLostError` once what had arrived
        has been received. A timeout, an interrupt or a `MemoryError` loses nothing.
        """
        end, deadline = self._end, Deadline(timeout, self._stream.group.timeout)
        value: T = end.gate.call(end.take, deadline)
        return value

    async def arecv(self, *, timeout: Timeout = DEFAULT) -> T:
        """`recv` for asyncio. If it is cancelled, the value goes to the next call."""
        end, deadline = self._end, Deadline(timeout, self._stream.group.timeout)
        value: T = await _awaiting.call(end.gate, end.take, deadline)
        return value

    def close(self, *, timeout: Timeout = DEFAULT) -> None:
        """End the receiver's loop, or tell the sender to stop. Closing again does nothing.

        The sender waits until its values have reached the receiver's process. It raises
        `tw.PeerLostError` if the receiver is known to have failed without taking them all.
        After an interrupt the values are still on their way, and closing again waits for them.
        """
        self._close(None, timeout)

    async def aclose(self, *, timeout: Timeout = DEFAULT) -> None:
        """`close` for asyncio. A cancel leaves the values on their way, as an interrupt does."""
        await self._aclose(None, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error if lowlevel.is_failure(error) else None, DEFAULT)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._aclose(error if lowlevel.is_failure(error) else None, DEFAULT)

    def __repr__(self) -> str:
        return self._end.name

    def _close(self, failure: BaseException | None, timeout: Timeout) -> None:
        if (deadline := self._begin_closing(failure, timeout)) is not None:
            sends = self._stream.stop_receiving()
            self._end_closing([one for one in sends if outlasts(one, deadline)], deadline)

    async def _aclose(self, failure: BaseException | None, timeout: Timeout) -> None:
        if (deadline := self._begin_closing(failure, timeout)) is not None:
            sends = self._stream.stop_receiving()
            late = [one for one in sends if await _awaiting.outlasts(one, deadline)]
            self._end_closing(late, deadline)

    def _begin_closing(self, failure: BaseException | None, timeout: Timeout) -> Deadline | None:
        """How long the values may take to leave, or None if there is nothing left to do."""
        deadline = Deadline(timeout, self._stream.group.timeout)
        if self._finished or not self._end.leave(failure):
            return None
        if failure is not None:
            return min(deadline, Deadline(_CLOSE_SECONDS_AFTER_FAILURE))
        try:
            self._end.report_untaken()
        except (tw.PeerLostError, tw.MismatchError):
            if not self._end.has_lost_peer and not self._end.has_clashed:
                # The receiver waits in a regroup. It may take the values only after that.
                if self._stream.is_flushed():
                    return deadline
                raise
            self._stream.abort([])  # Nobody is there to take what is left.
            self._finished = True
            raise
        return deadline

    def _end_closing(self, late: list[tw.Request[None]], deadline: Deadline) -> None:
        if undelivered := self._stream.abort(late):
            seconds = deadline.seconds
            text = f"{self} closed after {seconds:g} s with {undelivered} messages undelivered"
            warnings.warn(text, RuntimeWarning, stacklevel=4)
        self._finished = True
