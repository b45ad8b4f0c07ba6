"""Who a job's members are now, and the regroup that changes them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap import restarts
from tensorwire._bootstrap.linking import Links
from tensorwire._bootstrap.role import name_ranks
from tensorwire._bootstrap.roster import Roster
from tensorwire._bootstrap.venue import Venue
from tensorwire._comm.communicator import Communicator
from tensorwire._comm.contexts import context_for
from tensorwire._comm.regroup import agreement
from tensorwire._comm.regroup.agreement import Agreement, Expel, Message, Outcome, Send
from tensorwire._comm.regroup.standing import Standing, beside

if TYPE_CHECKING:
    from tensorwire._bootstrap.elastic.door import Door


class _TooFewError(errors.Error):
    pass


class Membership(Standing):
    def __init__(self, roster: Roster, links: Links) -> None:
        super().__init__()
        self.roster, self.links = roster, links
        self.door: Door | None = None
        """An elastic job's."""

    def open_door(self, venue: Venue) -> None:
        from tensorwire._bootstrap.elastic.door import Door

        self.door = Door(venue, self.links, self.roster)

    def close(self) -> None:
        if self.door:
            self.door.close()
        self.links.close()

    def regroup(
        self, comm: Communicator, min_size: int, timeout: float | None, spent: float
    ) -> Communicator:
        attempt = self._attempt_for(comm, min_size)
        if attempt.wait(Deadline(None if timeout is None else max(timeout - spent, 0))):
            return self._collect(attempt)
        late = [rank for rank in comm._absentees() if rank != comm.rank]
        holdup = f"it waits for {name_ranks(late)}" if late else "a rank is stopped or slow"
        raise errors.TimeoutError(
            f"rank {comm.rank} timed out after {timeout:g} s in regroup(): {holdup}. "
            "The regroup goes on, and the next call of regroup() waits for it again."
        )

    def _regroup(self, comm: Communicator, min_size: int) -> Communicator:
        try:
            if comm._finish_regroups_barrier():
                return comm
            number = comm._begin_regroup()
            return self._act_on(self._agree(comm, number, min_size), comm, number)
        except _TooFewError as error:
            raise errors.Error(*error.args) from None
        except BaseException:
            # The others would wait for this rank. A close that has begun must keep its sends.
            if not self.current.closed:
                comm.abort()
            raise

    def _agree(self, comm: Communicator, number: int, min_size: int) -> Outcome:
        talks = beside(comm, "regroup", number)
        ours = Agreement(
            comm.rank, comm.size, min_size, self.door.applicants if self.door else tuple
        )
        known = -1
        while ours.outcome is None:
            if (news := talks._regroup_news(known)) is None:
                raise errors.ClosedError(f"rank {comm.rank}'s communicator closed in regroup()")
            known, lost, absent, passed, is_expelled = news
            if is_expelled:
                return "left out"
            for effect in ours.step(_arrivals(talks), lost, passed, not absent):
                match effect:
                    case Send(to, message):
                        talks.isend(agreement.packed(message), to)
                    case Expel(rank):
                        why = "regroup() went on without it"
                        self.links.engine.drop(self.roster.members[rank], why, True)
        return ours.outcome

    def _act_on(self, outcome: Outcome, comm: Communicator, number: int) -> Communicator:
        engine = self.links.engine
        if outcome == "left out":
            raise errors.Error(
                f"the job went on without rank {comm.rank}, because it and an older rank had lost "
                "each other. Its communicator is closed"
            )
        if outcome == "unchanged":
            engine.end_regroup(True)
            return comm
        if outcome.unmet_size:
            engine.end_regroup(False)
            waiting = f", and {len(outcome.newcomers)} waiting to join" * bool(outcome.newcomers)
            raise _TooFewError(
                f"regroup() needs min_size={outcome.unmet_size} ranks, and has only "
                f"{name_ranks(outcome.survivors)} of {comm.size}{waiting}"
            )
        roster = self.roster.after(number, outcome.survivors, outcome.newcomers)
        if roster.newcomers:
            assert self.door
            self.door.link_newcomers(roster, lambda: comm.closed)
        self.links.keep_only({*self.roster.members, *roster.members})
        engine.set_crowded(self.links.is_crowded(roster.members))
        self.roster = roster
        if self.door:
            self.door.follow(roster)
            if roster.members[0] == self.links.member:
                restarts.note_drops(comm.size - len(outcome.survivors))
        return self._replace(comm)

    def _replace(self, comm: Communicator) -> Communicator:
        world, owner, roster = comm._world, comm._owner or comm, self.roster
        successor = Communicator(world, context_for(roster), roster.members, comm.timeout)
        successor._owner, successor._roster = owner, roster
        with world.grouping:
            if comm.closed:
                raise errors.ClosedError(f"rank {comm.rank}'s communicator closed in regroup()")
            self.hand_over(comm, successor)
            successor._replace_membership()
            owner._observe(successor, self.links.settings)
        return successor


def _arrivals(talks: Communicator) -> Iterator[tuple[int, Message]]:
    while status := talks.probe():
        # A message that was only offered is lost with its sender, and is as good as never sent.
        with suppress(errors.PeerLostError):
            yield status.source, agreement.unpacked(talks.recv(status.source))
