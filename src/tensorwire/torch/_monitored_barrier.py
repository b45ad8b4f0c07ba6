"""A barrier that names the ranks that did not reach it."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

import tensorwire as tw
from tensorwire.lowlevel import Deadline

Progress = Callable[[], dict[str, int]]
"""Gives the number of collectives that this rank has begun in each group."""


class MonitoredBarrier:
    """Every rank reports to rank 0, which tells them all who was missing.

    These are messages rather than a collective, so the group stays usable after a failure.
    """

    def __init__(self, parent: tw.Communicator) -> None:
        self._parent = parent
        self.communicators: list[tw.Communicator] = []  # One, from its first use on.
        # Each barrier has its own tag, so a report that came too late counts for no other.
        self._tags = count()

    def communicator(self) -> tw.Communicator:
        if not self.communicators:
            everyone = range(self._parent.size)
            self.communicators.append(self._parent.group(everyone, "monitored_barrier"))
        return self.communicators[0]

    def pass_through(self, timeout: float, patience: float, progress: Progress) -> None:
        """Rank 0 waits for `timeout` seconds. The others also give it `patience` to arrive."""
        comm = self.communicator()
        if comm.rank == 0:
            missing = _roll_call(comm, next(self._tags), timeout, progress)
        else:
            missing = self._report(comm, timeout + patience, progress())
        if missing:
            raise tw.Error(
                f"Rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))} failed to pass "
                f"monitoredBarrier in {round(timeout * 1000)} ms"
            )

    def _report(self, comm: tw.Communicator, timeout: float, own: dict[str, int]) -> list[int]:
        """A rank that is late for a barrier fails it. One that has skipped it goes on to the next.

        It has skipped it if it has begun a collective that rank 0 had not when the barrier failed.
        """
        while True:
            comm.send(None, 0, tag := next(self._tags))
            missing, progress = comm.recv(0, tag, timeout=timeout)
            is_ahead = any(own.get(group, 0) > calls for group, calls in progress.items())
            if comm.rank not in missing or not is_ahead:
                return list(missing)


def _roll_call(comm: tw.Communicator, tag: int, timeout: float, progress: Progress) -> list[int]:
    deadline = Deadline(timeout)
    missing = []
    for peer in range(1, comm.size):
        try:
            comm.recv(peer, tag, timeout=deadline.left())
        except (tw.TimeoutError, tw.PeerLostError):
            missing.append(peer)
    verdict = missing, progress() if missing else {}
    for peer in range(1, comm.size):
        with suppress(tw.PeerLostError):
            comm.send(verdict, peer, tag)
    return missing
