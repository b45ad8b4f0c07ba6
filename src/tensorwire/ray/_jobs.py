"""The jobs that this process has joined through Ray, each followed through its regroups."""

import contextlib
import time

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.ray._line import Line

_LOOK_AGAIN_SECONDS = 0.5

_jobs: dict[str, "Job"] = {}


class Job:
    """It is among `joined()` until its `close`. `id` is the same in every member."""

    def __init__(self, job_id: str, comm: tw.Communicator, *, is_founder: bool = True) -> None:
        self.id, self._first = job_id, comm
        self.founding_rank = comm.rank if is_founder else None
        # Not `comm.closed`, which is also true for a moment in each regroup.
        self.has_left = False
        self._line: Line | None = None
        self._lock = lowlevel.new_lock()
        _jobs[job_id] = self

    @property
    def comm(self) -> tw.Communicator:
        return lowlevel.latest(self._first)

    def is_member(self) -> bool:
        """Not a newcomer that has yet to be admitted, and not closed."""
        comm = self.comm
        return not comm.closed and (self.founding_rank is not None or comm is not self._first)

    def close(self) -> None:
        self.has_left = True
        _jobs.pop(self.id, None)
        with self._first:  # Unlike `close()`, this ends the newest one, even during a regroup.
            pass

    def line(self) -> Line:
        """That of the latest communicator. Raises `tw.ClosedError` if that is closed."""
        with self._lock:
            comm = self.comm
            if self._line is None or self._line.parent is not comm:
                self._line = Line(comm)
                if not self.has_founding_ranks(self._line):
                    self._line.call_roll()
            if comm.closed:
                raise tw.ClosedError("the communicator is closed, or a regroup is replacing it")
            return self._line

    def has_founding_ranks(self, line: Line) -> bool:
        return self.founding_rank is not None and line.parent is self._first

    def attend_roll_calls(self) -> None:
        """Even a member with no tensors must reply, or a search for a dead producer never ends."""
        lowlevel.Daemon("tensorwire-ray-roll", self._follow_regroups).start()

    def _follow_regroups(self) -> None:
        # It polls, since nothing announces a regroup. Only a search that fails waits for that.
        while not self.has_left:
            if self.comm is not self._first:
                with contextlib.suppress(tw.ClosedError, MemoryError):
                    self.line()
            time.sleep(_LOOK_AGAIN_SECONDS)


def joined() -> dict[str, Job]:
    """By id, oldest first."""
    return _jobs.copy()
