"""What a member and a newcomer have in common: one regroup at a time, which outlasts its call."""

import weakref
from abc import ABC, abstractmethod

from tensorwire._base import errors, locks
from tensorwire._bootstrap.needs import no_thread
from tensorwire._comm import explain
from tensorwire._comm.communicator import Communicator
from tensorwire._comm.contexts import context_of
from tensorwire._comm.regroup.attempt import Attempt


def beside(comm: Communicator, purpose: str, number: int) -> Communicator:
    """A group of all its members, which no call of `group` can repeat."""
    context = context_of(comm._context, ((), purpose), number)
    return Communicator(comm._world, context, comm._members, None)


class Standing(ABC):
    """A process's place in a job, which all its communicators of that job share."""

    current: Communicator

    def __init__(self) -> None:
        self._starting = locks.new_lock()
        self._under_way: tuple[Communicator, Attempt[Communicator]] | None = None
        self._predecessor: weakref.ref[Communicator] | None = None

    @abstractmethod
    def regroup(
        self, comm: Communicator, min_size: int, timeout: float | None, spent: float
    ) -> Communicator:
        """`spent` is the part of `timeout` that the barrier took."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _regroup(self, comm: Communicator, min_size: int) -> Communicator: ...

    def hand_over(self, comm: Communicator, successor: Communicator) -> None:
        """Before `comm` is finished, so that the latest never looks closed."""
        self._predecessor, self.current = weakref.ref(comm), successor

    def unclaimed_successor(self, comm: Communicator) -> Communicator | None:
        """An interrupt may have come between a call's end and the assignment of its result."""
        if self._under_way or not self._predecessor or self._predecessor() is not comm:
            return None
        return None if self.current.closed or self.current._has_run_collectives() else self.current

    def _attempt_for(self, comm: Communicator, min_size: int) -> Attempt[Communicator]:
        """The one that an earlier call left, or a new one."""
        with self._starting:
            earlier, attempt = self._under_way or (None, None)
            # An interrupt or a shortage may have kept its thread from starting.
            if attempt and earlier is comm and not attempt.thread.withdraw():
                return attempt
            if comm.closed:
                raise errors.ClosedError(
                    f"rank {comm.rank} cannot regroup: {explain.why_closed(comm)}"
                )
            attempt = Attempt(lambda: self._regroup(comm, min_size))
            self._under_way = comm, attempt
            try:
                attempt.thread.start()
            except RuntimeError:
                raise no_thread(comm.rank) from None
            return attempt

    def _collect(self, attempt: Attempt[Communicator]) -> Communicator:
        if self._under_way and self._under_way[1] is attempt:
            comm, self._under_way = self._under_way[0], None
            comm._end_regrouping()
        if (result := attempt.result()).closed:
            raise errors.ClosedError("the communicator closed in regroup()")
        return result
