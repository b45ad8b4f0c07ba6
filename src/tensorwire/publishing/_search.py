"""One call's way to the newest version: when to ask for it, how long to wait, and when to raise."""

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.channel import EndOfChannel
from tensorwire.lowlevel import Deadline, News, Timeout

# A publisher's engine answers at once, so one that is silent for this long is stopped.
_PATIENCE_SECONDS = 0.4


def closed_error(comm: tw.Communicator, subject: object) -> Exception:
    if not comm.closed:
        return tw.ClosedError(f"{subject} is closed")
    if lowlevel.is_replaced(comm):
        return tw.ClosedError(f"{subject} is closed: regroup() has replaced its communicator")
    return tw.ClosedError(f"{subject} is closed, since its communicator is")


class Feed:
    """What all the calls of one subscriber share."""

    def __init__(
        self, comm: tw.Communicator, subscription: lowlevel.Subscription, src: int, name: str
    ) -> None:
        self.comm, self.subscription, self.src, self._name = comm, subscription, src, name
        self.first_answer = Deadline(_PATIENCE_SECONDS)

    def __repr__(self) -> str:
        name = f" {self._name!r}" if self._name else ""
        return f"<subscriber{name} on rank {self.comm.rank} to rank {self.src}>"


class Search:
    """A timeout limits the wait for a version to exist. Fetching one goes on while it moves."""

    def __init__(self, feed: Feed, timeout: Timeout) -> None:
        self._feed, self._subscription = feed, feed.subscription
        self._deadline = Deadline(timeout, feed.comm.timeout)
        self._news = self._subscription.news()
        # What an earlier call fetched and left may have been overtaken since.
        self._oldest = self._news.newest
        self._progress: tuple[int, int] | None = None
        self._stall = self._deadline

    def wait(self) -> None:
        """Until a version has landed that this call may take."""
        while not self._has_landed():
            self._wait_for_change(self._fetch())

    async def wait_async(self) -> None:
        import asyncio

        while not self._has_landed():
            seconds = self._fetch()
            try:
                async with asyncio.timeout(seconds):
                    await self._subscription.change(self._news.changes)
            except (tw.Error, TimeoutError) as error:
                self._raise_unless_in_news(error)

    def poll(self) -> bool:
        while True:
            news = self._look()
            if news.landed > news.taken or (news.newest > news.taken and not news.is_lost):
                return True
            if self._deadline.seconds != 0:
                self._raise_if_over()
            limit = self._limit()
            if limit.has_passed() or news.is_lost:
                return False
            self._wait_for_change(limit.left())

    def _look(self) -> News:
        self._news = self._subscription.news()
        if not self._news.is_open:
            raise closed_error(self._feed.comm, self._feed)
        return self._news

    def _has_landed(self) -> bool:
        news = self._look()
        return news.landed > news.taken and (news.landed >= self._oldest or news.is_lost)

    def _fetch(self) -> float | None:
        """Ask for what there is, and return how long to wait for a change."""
        news = self._news
        self._raise_if_over()
        limit = self._limit()
        if news.newest > news.taken:
            self._subscription.ask()
            if (progress := (news.changes, news.arrived_bytes)) != self._progress:
                self._progress, self._stall = progress, Deadline(_PATIENCE_SECONDS)
            limit = max(limit, self._stall)
        if limit.has_passed():
            raise tw.TimeoutError(
                f"{self._feed} timed out after {self._deadline.seconds:g} s, {self._awaited()}"
            )
        return limit.left()

    def _limit(self) -> Deadline:
        if self._news.is_answered:
            return self._deadline
        return max(self._deadline, self._feed.first_answer)

    def _awaited(self) -> str:
        news, src = self._news, self._feed.src
        if not news.is_answered:
            return f"and rank {src} has not answered its subscription"
        if news.newest > news.taken:
            return f"waiting for rank {src} to deliver a version that it has published"
        if news.taken:
            return f"waiting for a version newer than {news.taken}"
        return f"waiting for the first version: rank {src} has published none under that name"

    def _raise_if_over(self) -> None:
        news, src = self._news, self._feed.src
        if news.newest > news.taken and not news.is_lost:
            return
        if news.has_ended and news.newest <= news.taken:
            raise EndOfChannel(f"{self._feed} has ended: rank {src} closed the publisher")
        how = "went before its last version had arrived" if news.has_ended else news.failure
        if how:
            raise tw.PeerLostError(f"{self._feed} has lost its publisher: rank {src} {how}", src)

    def _wait_for_change(self, seconds: float | None) -> None:
        change = None
        try:
            change = lowlevel.begin_step(self._subscription.change, self._news.changes)
            lowlevel.wait_or_withdraw(change, seconds)
        except tw.Error as error:
            self._raise_unless_in_news(error)
        finally:
            if change is not None:
                change.cancel()

    def _raise_unless_in_news(self, error: Exception) -> None:
        """A wait has failed. The next look mostly says why in better words."""
        if isinstance(error, tw.PeerLostError):
            news = self._subscription.news()
            if not news.is_lost and not news.is_arriving and news.changes == self._news.changes:
                raise error  # The publisher has lost another rank, and waits in `regroup`.
