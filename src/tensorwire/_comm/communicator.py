"""The communicator. Sending and receiving are native; collectives are mixed in."""

import math
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar

from tensorwire import _core
from tensorwire._base import errors, lifetime, locks, settings
from tensorwire._base.arguments import checked_integer, checked_rank
from tensorwire._bootstrap import linking
from tensorwire._bootstrap.needs import no_thread
from tensorwire._bootstrap.roster import Roster
from tensorwire._comm import explain
from tensorwire._comm.collectives import movement
from tensorwire._comm.collectives.methods import Collectives
from tensorwire._comm.collectives.placement import place
from tensorwire._comm.contexts import GroupKey, context_for, context_of
from tensorwire._comm.observe.observer import Observer
from tensorwire._comm.observe.report import Subject, stats

if TYPE_CHECKING:
    from tensorwire._comm.regroup.standing import Standing

_CLOSE_SECONDS_AFTER_EXCEPTION = 1.0

_Kind = TypeVar("_Kind", bound="Communicator")

_shared_list: Callable[[tuple[int, ...]], list[int]] = lru_cache(maxsize=512)(list)


@dataclass(frozen=True, eq=False)
class World:
    """What a communicator from `init`, `listen` or `connect` shares with all its groups."""

    name: str
    engine: _core.Engine
    job: str
    rank: int
    host_of: Callable[[int], int]
    transport_of: Callable[[int], str]
    """Empty for a rank of a star that is out of reach, or long gone."""
    release: Callable[[], None] = lambda: None
    """Called once it has closed."""
    links: linking.Links | None = None
    standing: "Standing | None" = None
    """Both are a job's."""
    grouping: "locks.RLock" = field(default_factory=locks.new_rlock)
    unreturned: "dict[tuple[int, GroupKey, int], Communicator]" = field(default_factory=dict)
    """Groups that were made by a call that then raised."""


class Communicator(Collectives):
    """A rank's handle on a job, or on a group within one. Any thread may call any method.

    Get one from `tw.init()` or `group()`. Use it as a context manager, or `close()` it.
    """

    __module__ = "tensorwire"
    # Programs make thousands of groups, and a dict would be a third of each one's memory.
    __slots__ = (
        "_context",
        "_copier",
        "_groups_made",
        "_has_closed",
        "_members",
        "_observer",
        "_owner",
        "_roster",
        "_world",
    )

    def __init__(
        self,
        world: World,
        context: int,
        members: list[int],
        timeout: float | None,
        is_world: bool = False,
    ) -> None:
        self._world = world
        self._context = context
        self._members = _shared_list(tuple(members))
        self._groups_made: dict[GroupKey, int] = {}
        self._observer: Observer | None = None
        self._copier: Communicator | None = None  # An idle group, for `copy_tree`.
        self._has_closed = False
        self._owner: Communicator | None = None  # After a regroup, the one whose engine it is.
        self._roster: Roster | None = None
        placement = place(members.index(world.rank), [*map(world.host_of, members)])
        # Last, so that one which has a size is whole.
        super().__init__(world.engine, context, members, timeout, is_world, placement)

    @property
    def hosts(self) -> tuple[int, ...]:
        """Each rank's host, numbered from 0 in order of first appearance."""
        return self._placement.hosts

    @property
    def previous_ranks(self) -> tuple[int | None, ...]:
        """Each member's rank before the `regroup` that made this communicator, or None."""
        return tuple(self._roster.previous_ranks) if self._roster else (None,) * self.size

    @property
    def lost(self) -> frozenset[int]:
        """The ranks that have exited, closed or stopped answering. Loss is permanent."""
        return frozenset(self._lost())

    @property
    def closed(self) -> bool:
        """Whether it was closed, was replaced by `regroup`, or belongs to the parent of a fork."""
        return self._world.engine.forked or self._is_closed()

    def transport(self, peer: SupportsIndex) -> str:
        """How messages travel to `peer`: "self", "shm" or "tcp"."""
        rank = checked_rank(peer, self.size)
        if transport := self._world.transport_of(*self._members_at([rank])):
            return transport
        raise ValueError(f"rank {self.rank} has no link to rank {rank}")

    def stats(self) -> dict[str, Any]:
        """This rank's counters, such as `bytes_sent` and `seconds_waited`, as plain data.

        `peers` has them for each member. A communicator and its groups count together.
        """
        return stats(self, self._world.transport_of)

    def group(self, ranks: Iterable[SupportsIndex], name: str = "") -> "Communicator":
        """Return at once a communicator of these ranks, numbered in list order, with its own tags.

        Only members call it. A member's nth call with the same ranks and name joins the others'
        nth. Closing or dropping a group leaves its parent open.
        """
        chosen = [checked_rank(rank, self.size) for rank in ranks]
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"a rank appears twice in the group {chosen}")
        if self.rank not in chosen:
            raise ValueError(f"rank {self.rank} is not a member of the group {chosen}")
        return self._new_group(tuple(chosen), self._members_at(chosen), name)

    def _duplicate(self, name: str = "") -> "Communicator":
        return self.group(range(self.size), name)

    def _members_at(self, ranks: list[int]) -> list[int]:
        """Their ranks in the world."""
        return [self._members[rank] for rank in ranks]

    def _new_group(
        self, ranks: tuple[int, ...] | None, members: list[int], name: str
    ) -> "Communicator":
        if not isinstance(name, str):
            raise TypeError(f"a group's name must be a str, not {name!r}")
        self._check_open_for_groups()  # A forked child may have the lock, held for good.
        key, kind = (ranks, name), type(self) if ranks is None else Communicator
        # A call that raises, by Ctrl-C say, does not count. It leaves its group for the next one,
        # because dropping that would close it.
        group = None
        try:
            with self._world.grouping:  # A regroup holds it while it finishes all groups.
                self._check_open_for_groups()
                number = self._groups_made.setdefault(key, 0)
                turn = self._context, key, number
                group = self._world.unreturned.setdefault(turn, kind.__new__(kind))
                if not group.size:
                    context = context_of(*turn)
                    Communicator.__init__(group, self._world, context, members, self.timeout)
                self._groups_made[key] = number + 1
                del self._world.unreturned[turn]
            return group
        except BaseException:
            if group is not None and self._groups_made[key] == number + 1:
                self._groups_made[key] = number
                self._world.unreturned[turn] = group
            raise

    def _check_open_for_groups(self) -> None:
        if self.closed:
            forked = self._world.engine.forked
            why = "its communicator is closed" if forked else explain.why_closed(self)
            raise errors.ClosedError(f"rank {self.rank} cannot make a group: {why}")

    def close(self) -> None:
        """Cancel pending receives, then wait up to the timeout for sends to reach their peers.

        A `RuntimeWarning` names those that did not, or a collective on which the members disagreed
        unnoticed. Closing again does nothing. One that `regroup` has replaced only drops its
        messages, whereas its `with` block and its `abort` still end this rank's part in the job.
        """
        if self._is_job() and self._latest() is not self and not self._latest().closed:
            self._warn_of(self._close_alone())
        else:
            self._shut(after_exception=False)

    def abort(self) -> None:
        """Close without waiting, and without a warning. Sends that are still here are given up.

        Calls that wait on other threads raise `ClosedError`, and the peers see this rank as lost.
        On a group, a transfer that is under way goes on, and so does a call that waits for it.
        """
        self._close_within(0, after_exception=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._shut(lifetime.is_failure(error))

    def __repr__(self) -> str:
        what = "communicator" if self._is_job() else f"group {self._ranks_in_job(self._members)} of"
        closed = ", closed" if self.closed else ""
        return f"<tensorwire {what} {self._world.name!r}: rank {self.rank} of {self.size}{closed}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a communicator belongs to its process, and cannot be pickled or copied")

    def _is_job(self) -> bool:
        """It is not a group."""
        return self._is_world or self._owner is not None

    def _latest(self) -> "Communicator":
        """The job's communicator since its last regroup."""
        current = self._world.standing.current if self._world.standing else self
        return current if current._world is self._world else current._latest()

    def _member_ids(self) -> tuple[int, ...]:
        """For each rank, a number that it keeps through regroups and that no other ever gets."""
        return tuple(range(self.size) if self._is_star else self._members)

    def _cut_off(self, rank: SupportsIndex, reason: str) -> None:
        """End the link to a rank at once, in every group. Each then sees the other as lost."""
        [member] = self._members_at([checked_rank(rank, self.size)])
        if member == self._world.rank or self._world.standing is None:
            raise ValueError("only another rank of a job can be cut off")
        if not self._world.engine.forked:
            self._world.engine.drop(member, reason, False)

    def _ranks_in_job(self, members: Iterable[int]) -> list[int]:
        """As the job is numbered now, with -1 for one that has left it."""
        if self._world.standing is None or self._latest()._world is not self._world:
            return [*members]
        rank_of = {member: rank for rank, member in enumerate(self._latest()._members)}
        return [rank_of.get(member, -1) for member in members]

    def _checked_min_size(self, min_size: object) -> int:
        """The native `regroup` calls this and the next three."""
        return checked_integer("min_size", min_size, 1)

    def _regroup_plan(self) -> _core.Plan:
        return movement.barrier(self._placement, "regroup()")

    def _regroup_in_background(self, min_size: int) -> None:
        assert self._world.standing
        self._world.standing._attempt_for(self, min_size)

    def _regroup(self, min_size: int, timeout: float | None, spent: float) -> "Communicator":
        if self._world.standing is None or not self._is_job():
            raise explain.no_regroup(self._is_star)
        standing = self._world.standing
        return standing.unclaimed_successor(self) or standing.regroup(
            self, min_size, timeout, spent
        )

    def _job_id(self) -> str:
        """Text that is the same on every rank of one `init`, and differs for any other."""
        return self._world.job

    def _close_before(self, close: Callable[[bool], None]) -> Callable[[], object]:
        """Call `close(after_failure)` before the job closes. What this returns takes that back."""
        return lifetime.close_before(self._world, close)

    def _close_when_dropped(self, owner: object) -> None:
        """Close in the background once `owner` is freed."""
        # At exit all communicators are closed together, which cannot deadlock.
        weakref.finalize(owner, lifetime.close_without_waiting, self).atexit = False

    def _close_after_failure(self) -> None:
        """Close as a `with` block that raised does."""
        self._shut(after_exception=True)

    def _stop_observing(self) -> None:
        if self._observer is not None:
            self._observer.stop()

    def _observe(self, latest: "Communicator", chosen: settings.RankSettings) -> None:
        """Status and traces take each membership for a job of its own, since its ranks differ."""
        self._stop_observing()
        world, regroups = self._world, latest._roster.regroups if latest._roster else 0
        job = f"{world.job} {regroups}" if regroups else world.job
        self._observer = Observer(Subject(latest, world.name, job, world.transport_of), chosen)

    def _shut(self, after_exception: bool) -> None:
        seconds = math.inf if self.timeout is None else self.timeout
        if after_exception:
            seconds = min(seconds, _CLOSE_SECONDS_AFTER_EXCEPTION)
        self._warn_of(self._close_within(seconds, after_exception), depth=4)

    def _warn_of(self, texts: list[str], depth: int = 3) -> None:
        for text in texts:
            warnings.warn(text, RuntimeWarning, stacklevel=depth)

    def _close_alone(self) -> list[str]:
        seconds = math.inf if self.timeout is None else self.timeout
        sends = [] if self._world.engine.forked else self._close(seconds, True)[0]
        return [self._undelivered(seconds, sends, [])] if sends else []

    def _undelivered(self, seconds: float, sends: list[tuple[int, int]], peers: list[int]) -> str:
        ranks = self._ranks_in_job([self._world.rank, *peers])
        to = self._ranks_in_job(peer for peer, _ in sends)
        sends = [(rank, tag) for rank, (_, tag) in zip(to, sends, strict=True)]
        return explain.undelivered(ranks[0], seconds, sends, ranks[1:])

    def _close_within(self, seconds: float, after_exception: bool) -> list[str]:
        """Returns what the user should be warned of."""
        texts = self._owner._close_within(seconds, after_exception) if self._owner else []
        if self._world.engine.forked or self._has_closed or (self._owner and not self._is_world):
            return texts
        self._copier = None
        try:
            if self._is_world:
                lifetime.close_dependents(self._world, after_exception)
            sends, unflushed = self._close(seconds)
        finally:
            # If Ctrl-C came before the closing began, the exit has still to do it.
            if self._is_world and self._is_closed() and not self._is_replaced():
                self._world.release()
                with self._world.grouping:
                    self._stop_observing()
                lifetime.forget(self)
        self._has_closed = True
        if dispute := self._untold_disagreement():
            texts.append(f"the members of a collective disagreed, though it returned: {dispute}")
        if sends or unflushed:
            texts.append(self._undelivered(seconds, sends, unflushed))
        return texts


def open_world(
    kind: type[_Kind],
    world: World,
    members: list[int],
    timeout: float | None,
    chosen: settings.RankSettings,
    peer_pids: Collection[int] = (),
    roster: Roster | None = None,
) -> _Kind:
    try:
        comm = kind(world, context_for(roster), members, timeout, is_world=True)
    except BlockingIOError:  # What pthread_create says.
        raise no_thread(world.rank) from None
    try:
        comm._roster = roster
        if world.standing:
            world.standing.current = comm
        lifetime.close_at_exit(comm, peer_pids)
        comm._observe(comm, chosen)
    except BaseException:
        comm._close_after_failure()
        raise
    return comm
