"""`tw.Publisher` and `tw.Subscriber`: the newest value, for many readers.

The engine keeps the newest version and answers for the publisher, so nothing here runs in the
background. A call takes effect in its last step, which is native, or not at all.
"""

import contextlib
from typing import TYPE_CHECKING, Any, Generic, Self, SupportsIndex, TypeVar

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.channel import Receiver
from tensorwire.lowlevel import DEFAULT, Timeout, begin_step
from tensorwire.publishing._search import Feed, Search, closed_error

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)  # So that `Subscriber(...)` needs no type.
else:
    T = TypeVar("T")


class Publisher(Generic[T]):
    """Offers the newest version of a value to any number of subscribers, and waits for none.

        with tw.Publisher(comm) as weights:         with tw.Subscriber(comm, 0) as weights:
            for batch in loader:                        while True:
                train(model, batch)                         model.load_state_dict(weights.recv())
                weights.publish(model.state_dict())         act(model)

    `name` tells apart several publishers on one rank.
    """

    __module__ = "tensorwire"

    def __init__(self, comm: tw.Communicator, name: str = "") -> None:
        self._publication = lowlevel.Publication(comm, name)
        self._comm, self._name = comm, name
        self._has_closed = False
        if comm.closed:
            raise closed_error(comm, self)

    @property
    def version(self) -> int:
        """What the latest `publish` returned, or 0."""
        return self._publication.version

    @property
    def closed(self) -> bool:
        """Whether it or its communicator has been closed."""
        return self._has_closed or self._comm.closed

    def publish(self, value: T, *, timeout: Timeout = DEFAULT, stream: object = None) -> int:
        """Copy a value, and return its version: 1, 2, 3... If it raises, nothing was published.

        It waits only for the earlier work on `stream`, if the value has arrays on a GPU.
        """
        version = begin_step(self._publication.publish, value, timeout, stream)
        if version is None:
            raise closed_error(self._comm, self)
        return version

    def close(self) -> None:
        """End the subscribers' loops, after the last version. Closing again does nothing.

        It does not wait: a version that is on its way goes on, as after an `isend`.
        """
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(f"failed with {ascii(error)[:1000]}" if lowlevel.is_failure(error) else None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<publisher{f' {self._name!r}' if self._name else ''} on rank {self._comm.rank}>"

    def _end(self, failure: str | None) -> None:
        with contextlib.suppress(tw.ClosedError):  # In a forked child.
            begin_step(self._publication.end, failure)
            self._has_closed = True


class Subscriber(Receiver[T]):
    """Receives the newest version that rank `src` has published under `name`.

    It may be made at any time, also before its publisher. Versions that come and go between two
    calls are skipped.
    """

    __module__ = "tensorwire"

    def __init__(self, comm: tw.Communicator, src: SupportsIndex, name: str = "") -> None:
        self._subscription = lowlevel.Subscription(comm, src, name)
        self._feed = Feed(comm, self._subscription, src.__index__(), name)
        if comm.closed:
            raise closed_error(comm, self)

    @property
    def version(self) -> int:
        """That of the value that this subscriber got last, or 0."""
        return self._subscription.version

    @property
    def closed(self) -> bool:
        """Whether it or its communicator has been closed."""
        return self._feed.comm.closed or not self._subscription.news().is_open

    def recv(
        self, *, timeout: Timeout = DEFAULT, device: object = None, stream: object = None
    ) -> T:
        """Wait for a version that is newer than `version`, and return the newest.

        After the publisher's last it raises a `tw.ClosedError` that is also an `EOFError`, or
        `tw.PeerLostError` if the publisher failed. A call that raises loses nothing.
        """
        search = Search(self._feed, timeout)
        while True:
            search.wait()
            if taken := self._take(device, stream):  # Or else another thread was sooner.
                return taken[0]

    def recv_into(
        self, out: object, *, timeout: Timeout = DEFAULT, stream: object = None
    ) -> tw.Status:
        """Like `recv`, but fill `out` as `comm.recv_into` does, once the version is here whole.

        One that does not fit raises `tw.MismatchError`, and can still be received.
        """
        search = Search(self._feed, timeout)
        while True:
            search.wait()
            status = begin_step(self._subscription.take_into, out, stream)
            if status is not None:
                return status

    async def arecv(
        self, *, timeout: Timeout = DEFAULT, device: object = None, stream: object = None
    ) -> T:
        """`recv`, without blocking the event loop. Cancelling it loses nothing."""
        search = Search(self._feed, timeout)
        while True:
            await search.wait_async()
            if taken := self._take(device, stream):
                return taken[0]

    def poll(self, *, timeout: Timeout = 0) -> bool:
        """Whether there is a version that is newer than `version`. It fetches nothing.

        Like `comm.probe`, it raises what `recv` would at the end only if it is told to wait.
        """
        return Search(self._feed, timeout).poll()

    def close(self) -> None:
        """Stop subscribing. What was received stays valid, and closing again does nothing."""
        with contextlib.suppress(tw.ClosedError):  # In a forked child.
            self._subscription.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._feed)

    def _take(self, device: object, stream: object) -> tuple[T, ...]:
        try:
            return begin_step(self._subscription.take, device, stream)
        except tw.MismatchError as error:  # A registered class has refused its part.
            error.args = (
                f"{error}. The version is not lost: ask {self} for it again inside "
                "`with tw.as_unregistered():` to get its parts.",
            )
            raise
