"""The standing of a process that has called `tw.join`, until a job admits it."""

from collections.abc import Callable

from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._base.settings import RankSettings
from tensorwire._bootstrap.elastic.applicant import Admitted, Applicant, GaveUpError
from tensorwire._bootstrap.needs import no_thread
from tensorwire._bootstrap.store_worker import StoreWorker
from tensorwire._bootstrap.venue import Venue
from tensorwire._comm.communicator import Communicator
from tensorwire._comm.regroup.standing import Standing, beside


class Candidacy(Standing):
    """It applies only while a `regroup` waits, since a job that admits it then needs its calls."""

    def __init__(
        self,
        venue: Venue,
        settings: RankSettings,
        open_admitted: Callable[[Admitted, float | None], Communicator],
    ) -> None:
        super().__init__()
        self._venue, self._settings, self._open_admitted = venue, settings, open_admitted
        self._waiting: set[object] = set()
        self._applicant: Applicant | None = None
        self._owns_venue = True
        self._store: StoreWorker | None = None  # One for all attempts, since it may be stuck.

    def close(self) -> None:
        self._close_store()
        if self._owns_venue:
            self._venue.close()

    def _started_store(self) -> StoreWorker:
        if self._store is None:
            store = StoreWorker(self._venue.store, self._venue.name, close_store=False)
            if not store.start():
                store.close(failed=True)
                raise no_thread(0)
            self._store = store
        return self._store

    def _close_store(self) -> None:
        if self._store:
            self._store.close(failed=True)

    def regroup(
        self, comm: Communicator, min_size: int, timeout: float | None, spent: float
    ) -> Communicator:
        deadline, call = Deadline(timeout), object()
        try:
            self._waiting.add(call)
            while (attempt := self._attempt_for(comm, min_size)).wait(deadline):
                try:
                    return self._collect(attempt)
                except GaveUpError:  # For an earlier call.
                    continue
        finally:
            self._waiting.discard(call)
            if self._applicant:
                self._applicant.reconsider()
        holdup = (
            self._applicant.holdup() if self._applicant else "it has not looked for the job yet"
        )
        raise errors.TimeoutError(
            f"timed out after {timeout:g} s waiting to join {self._venue.name!r}: {holdup}"
        )

    def _regroup(self, comm: Communicator, min_size: int) -> Communicator:
        applicant = Applicant(
            self._venue,
            self._started_store(),
            self._settings,
            lambda: bool(self._waiting),
            lambda: comm.closed,
        )
        self._applicant = applicant
        try:
            admitted = applicant.apply()
        except Exception:
            if comm.closed:  # Whatever failed, that is why.
                self._close_store()
                raise errors.ClosedError("the communicator closed in regroup()") from None
            raise
        self._owns_venue = False
        self._close_store()
        member = self._open_admitted(admitted, comm.timeout)
        if comm.closed or member.size < min_size:
            member.abort()
            if comm.closed:
                raise errors.ClosedError("the communicator closed in regroup()")
            comm.abort()
            raise errors.Error(
                f"regroup() needs min_size={min_size} ranks, and the job has {member.size} with "
                "this one, which has left it again"
            )
        self._make_way(comm, member)
        return member

    def _make_way(self, comm: Communicator, member: Communicator) -> None:
        """`comm` has an engine of its own, which stays only for what it has sent to itself."""
        self.hand_over(comm, member)
        with comm._world.grouping:
            beside(comm, "joined", 0)._replace_membership()
        if comm._unmatched(0)[1]:
            comm._stop_observing()
        else:
            comm.abort()
        comm._owner = member
