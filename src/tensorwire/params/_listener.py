"""Taking in a server's requests. One that there is no memory for holds up only its own rank."""

import time
from collections import deque
from typing import Any, cast

import tensorwire as tw
from tensorwire.lowlevel import Deadline, abandon, without_building
from tensorwire.params import _protocol as protocol
from tensorwire.params._memory import RETRY_SECONDS, Reserve

_NEWCOMERS = -1  # In the place of a rank.
_NO_RANKS = range(0)
_NOTHING = 0, 0, protocol.request(protocol.WAKE)


class Listener:
    def __init__(self, requests: tw.Communicator, reserve: Reserve) -> None:
        self._requests, self._reserve = requests, reserve
        # A receive for each rank, because one from ANY would not report a death.
        self._listening: dict[tw.Request[Any], int] = {}
        # A list would free its storage when it is emptied, and so need memory for every request.
        self._unheard = deque(range(requests.size))
        self._known = len(self._unheard)
        if isinstance(requests, tw.ServerCommunicator):
            self._unheard.append(_NEWCOMERS)
        self._resting: list[int] = []
        """Ranks whose next message there was no memory for, until `_rest_ends`."""
        self._rest_ends = Deadline(0)
        self._stuck: dict[int, int] = {}
        """The tag of each rank's latest such message."""
        self.refused: set[tuple[int, int]] = set()
        """The ranks and tags of those that must be dropped, should memory be found after all."""

    def newcomers(self) -> range:
        """The ranks that have connected since the last call, which are listened to from now on."""
        if self._known == self._requests.size:
            return _NO_RANKS
        ranks = self._reserve.retry(range, self._known, self._requests.size)
        for rank in ranks:
            self._listen_again(rank)
        self._known = ranks.stop
        return ranks

    def take(self, timeout: float | None) -> tuple[int, int, protocol.Request]:
        """The next rank, tag and request. That may be a WAKE, LOST or REFUSED that is made here."""
        listening, unheard = self._listening, self._unheard
        try:
            if self._resting:
                timeout = self._rest(timeout)
            while unheard:
                posted = self._listen_to(unheard[-1])
                try:
                    listening[posted] = unheard[-1]
                except MemoryError:  # A receive that was dropped would swallow a request.
                    self._reserve.retry(listening.__setitem__, posted, unheard[-1])
                unheard.pop()
            if not listening:
                time.sleep(RETRY_SECONDS)
                return _NOTHING
            arrived = tw.wait_any(listening, timeout)
        except tw.TimeoutError:
            return _NOTHING
        except MemoryError:
            self._reserve.give_up()
            time.sleep(RETRY_SECONDS)
            return _NOTHING
        rank = listening.pop(arrived)
        if rank == _NEWCOMERS:
            self._listen_again(rank)
            return _NOTHING
        try:
            # No `unflatten` may hold up the server, or refuse a request.
            message = without_building(arrived.wait)
        except tw.PeerLostError:
            self._stuck.pop(rank, None)
            self.refused -= {one for one in self.refused if one[0] == rank}
            return rank, 0, protocol.request(protocol.LOST)
        except (MemoryError, TypeError, ValueError, RecursionError) as error:  # It cannot be made.
            if isinstance(error, MemoryError):
                self._reserve.give_up()
            if arrived.status is None:
                return self._starve(rank)
            if arrived.status.tag != 0:
                return self._discard(arrived, rank, arrived.status.tag, error)
            message = self._reserve.retry(without_building, arrived.wait)
        self._listen_again(rank)
        tag = arrived.status.tag  # type: ignore[union-attr]
        if self.refused and (rank, tag) in self.refused:
            self.refused.remove((rank, tag))
            return _NOTHING
        return rank, tag, message

    def stop(self) -> None:
        """Until the next `take`. A receive that is posted would keep the group open."""
        for request in [*self._listening]:
            if request.cancel():
                self._listen_again(self._listening.pop(request))

    def _listen_again(self, rank: int) -> None:
        try:  # Directly first, since a call of `retry` needs memory for its arguments.
            self._unheard.append(rank)
        except MemoryError:
            self._reserve.retry(self._unheard.append, rank)

    def _listen_to(self, rank: int) -> tw.Request[Any]:
        if rank == _NEWCOMERS:
            return cast(tw.ServerCommunicator, self._requests).iaccept()
        return self._requests.irecv(rank, tw.ANY)

    def _rest(self, timeout: float | None) -> float | None:
        if left := self._rest_ends.left():
            return left if timeout is None else min(left, timeout)
        while self._resting:
            self._listen_again(self._resting.pop())
        return timeout

    def _discard(
        self, arrived: tw.Request[Any], rank: int, tag: int, error: Exception
    ) -> tuple[int, int, protocol.Request]:
        """A message that could not be built may wait again. A receive that nobody reads ends it."""
        abandon(arrived)
        self._reserve.retry(self._requests.irecv, rank, tag).cancel()
        self._listen_again(rank)
        return rank, tag, protocol.request(protocol.REFUSED, protocol.failure_of(error))

    def _starve(self, rank: int) -> tuple[int, int, protocol.Request]:
        """The message stays until its sender withdraws it, which a refusal prompts."""
        if not self._resting:
            self._rest_ends = self._reserve.retry(Deadline, RETRY_SECONDS)
        self._reserve.retry(self._resting.append, rank)
        status = self._reserve.retry(self._requests.probe, rank, tw.ANY)
        if status is None:
            return _NOTHING
        # It is only certain that this is the message that failed if it was first before as well.
        tag, before = status.tag, self._stuck.get(rank)
        self._stuck[rank] = tag
        if tag == 0 or tag != before or (rank, tag) in self.refused:
            return _NOTHING
        self.refused.add((rank, tag))
        failure = protocol.failure_of(MemoryError(f"it has {status.nbytes:,} bytes"))
        return rank, tag, protocol.request(protocol.REFUSED, failure)
