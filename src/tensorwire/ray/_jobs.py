"""The jobs that this process has joined through Ray, each followed through its regroups."""

import itertools

import tensorwire as tw
from tensorwire import lowlevel

ASKING_TAG = 0  # Each answer has a tag of its own, above this.

_jobs: dict[str, "Job"] = {}


class Job:
    """`id` is the same in every member."""

    def __init__(self, job_id: str, comm: tw.Communicator, *, is_newcomer: bool = False) -> None:
        self.id, self._first = job_id, comm
        # Until it is admitted, a newcomer is alone in a job with an id of its own.
        self.alias = lowlevel.job_id(comm) if is_newcomer else None
        self.answer_tags = itertools.count(ASKING_TAG + 1)
        self._parent: tw.Communicator | None = None
        self._lock = lowlevel.new_lock()
        _jobs[job_id] = self

    @property
    def comm(self) -> tw.Communicator:
        return lowlevel.latest(self._first)

    @property
    def closed(self) -> bool:
        comm = self.comm
        return comm.closed and comm is self.comm  # A regroup may have just replaced it.

    def is_admitted(self, comm: tw.Communicator) -> bool:
        return lowlevel.job_id(comm) != self.alias

    def own_id(self, comm: tw.Communicator) -> int | str:
        """This process's member id, or its alias while it has none."""
        if self.is_admitted(comm):
            return lowlevel.member_ids(comm)[comm.rank]
        return lowlevel.job_id(comm)

    def transfer_group(self) -> tw.Communicator:
        """Where the latest members ask each other for tensors, apart from the user's messages."""
        with self._lock:
            return self._latest_group()

    def _latest_group(self) -> tw.Communicator:
        # A loop, since a group made just as a regroup replaces its parent is of no use.
        while self._parent is not (comm := self.comm):
            try:
                self._group = lowlevel.duplicate(comm, "tensors between Ray tasks")
                self._parent = comm
            except tw.ClosedError:
                if self.closed:
                    raise
        return self._group

    def close(self) -> None:
        _jobs.pop(self.id, None)
        with self._first:  # Unlike `close()`, this ends the newest one, even during a regroup.
            pass


def joined() -> dict[str, Job]:
    """The open ones by id, oldest first."""
    return {job.id: job for job in _jobs.copy().values() if not job.closed}
