"""The links that a group has joined, which outlive it when it shrinks."""

from collections.abc import Callable, Collection

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.torch._operators import served


class Job:
    """A communicator from `tw.init`. Closing it closes all its groups, so one group owns it."""

    def __init__(self, comm: tw.Communicator) -> None:
        self.comm = comm
        self._members = [*range(comm.size)]  # The owner's ranks, as the job numbers them.
        self._cancel_exit_hook: Callable[[], object] = lambda: None

    def exclude(self, ranks: Collection[int]) -> None:
        """From now on, closing does not wait for these ranks of the owner."""
        self._members = [one for rank, one in enumerate(self._members) if rank not in ranks]
        self._cancel_exit_hook()
        self._cancel_exit_hook = lowlevel.close_before(self.comm, self._close_if_excluded_live)

    def close(self, after_failure: bool) -> None:
        self._close_if_excluded_live(after_failure)
        close(self.comm, after_failure)

    def abort(self) -> None:
        self._cancel_exit_hook()
        self.comm.abort()

    def _close_if_excluded_live(self, after_failure: bool) -> None:
        """A stopped one would hold up the usual close, which waits until every link is empty.

        So the groups wait for their sends in full, and the links then get only a moment.
        """
        self._cancel_exit_hook()
        is_whole = len(self._members) == self.comm.size
        if is_whole or self.comm.closed or len({*self._members, *self.comm.lost}) == self.comm.size:
            return
        lowlevel.stop_receiving(self.comm)
        try:
            if not after_failure:
                for runner, _ in [*served.values()]:
                    if lowlevel.job_id(runner.comm) == lowlevel.job_id(self.comm):
                        runner.comm.close()
        finally:
            lowlevel.close_after_failure(self.comm)


def close(comm: tw.Communicator, after_failure: bool) -> None:
    lowlevel.close_after_failure(comm) if after_failure else comm.close()
