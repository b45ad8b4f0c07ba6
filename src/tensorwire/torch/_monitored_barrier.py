"""A barrier that names the ranks that did not reach it."""

from contextlib import suppress
from itertools import count

import tensorwire as tw
from tensorwire.lowlevel import Deadline


class MonitoredBarrier:
    """Every rank reports to rank 0, which tells them all who was missing.

    These are messages rather than a collective, so the group stays usable after a failure.
    """

    def __init__(self, parent: tw.Communicator) -> None:
        self._parent = parent
        self._comm: tw.Communicator | None = None
        # Each barrier has its own tag, so a report that came too late counts for no other.
        self._tags = count()

    def pass_through(self, timeout: float, patience: float) -> None:
        """Rank 0 waits for `timeout` seconds. The others also give it `patience` to arrive."""
        if self._comm is None:
            self._comm = self._parent.group(range(self._parent.size), "monitored_barrier")
        comm, tag = self._comm, next(self._tags)
        if comm.rank == 0:
            missing = _roll_call(comm, tag, timeout)
        else:
            comm.send(None, 0, tag)
            missing = comm.recv(0, tag, timeout=timeout + patience)
        if missing:
            raise tw.Error(
                f"Rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))} failed to pass "
                f"monitoredBarrier in {round(timeout * 1000)} ms"
            )

    def close(self) -> None:
        if self._comm is not None:
            self._comm.close()


def _roll_call(comm: tw.Communicator, tag: int, timeout: float) -> list[int]:
    deadline = Deadline(timeout)
    missing = []
    for peer in range(1, comm.size):
        try:
            comm.recv(peer, tag, timeout=deadline.left())
        except (tw.TimeoutError, tw.PeerLostError):
            missing.append(peer)
    for peer in range(1, comm.size):
        with suppress(tw.PeerLostError):
            comm.send(missing, peer, tag)
    return missing
