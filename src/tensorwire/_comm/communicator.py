"""`tw.init` and the communicator. Sending and receiving are native; collectives are mixed in."""

import hashlib
import json
import math
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self, SupportsIndex, TypeVar

from tensorwire import _core
from tensorwire._base import errors, lifetime, locks, settings
from tensorwire._base.arguments import checked_rank, checked_timeout
from tensorwire._bootstrap import joining, linking
from tensorwire._bootstrap.needs import no_thread
from tensorwire._comm import explain
from tensorwire._comm.collectives.methods import Collectives
from tensorwire._comm.collectives.placement import place
from tensorwire._comm.observe.observer import Observer
from tensorwire._comm.observe.report import Subject, stats

_CLOSE_SECONDS_AFTER_EXCEPTION = 1.0

_Kind = TypeVar("_Kind", bound="Communicator")
_GroupKey = tuple[tuple[int, ...] | None, str]  # Its ranks, or None for a star, and its name.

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
    """A job's."""
    grouping: "locks.RLock" = field(default_factory=locks.new_rlock)
    unreturned: "dict[tuple[int, _GroupKey, int], Communicator]" = field(default_factory=dict)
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
        "_world",
    )

    def __init__(
        self, world: World, context: int, members: list[int], timeout: float | None
    ) -> None:
        self._world = world
        self._context = context
        self._members = _shared_list(tuple(members))
        self._groups_made: dict[_GroupKey, int] = {}
        self._observer: Observer | None = None
        self._copier: Communicator | None = None  # An idle group, for `copy_tree`.
        self._has_closed = False
        placement = place(members.index(world.rank), [*map(world.host_of, members)])
        # Last, so that one which has a size is whole.
        super().__init__(world.engine, context, members, timeout, context == 0, placement)

    @property
    def hosts(self) -> tuple[int, ...]:
        """Each rank's host, numbered from 0 in order of first appearance."""
        return self._placement.hosts

    @property
    def lost(self) -> frozenset[int]:
        """The ranks that have exited, closed or stopped answering. Loss is permanent."""
        return frozenset(self._lost())

    @property
    def closed(self) -> bool:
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
        if self.closed:
            raise errors.ClosedError("cannot make a group: the communicator is closed")
        key, kind = (ranks, name), type(self) if ranks is None else Communicator
        # A call that raises, by Ctrl-C say, does not count. It leaves its group for the next one,
        # because dropping that would close it.
        group = None
        try:
            with self._world.grouping:
                number = self._groups_made.setdefault(key, 0)
                turn = self._context, key, number
                group = self._world.unreturned.setdefault(turn, kind.__new__(kind))
                if not group.size:
                    context = _context_of(*turn)
                    Communicator.__init__(group, self._world, context, members, self.timeout)
                self._groups_made[key] = number + 1
                del self._world.unreturned[turn]
            return group
        except BaseException:
            if group is not None and self._groups_made[key] == number + 1:
                self._groups_made[key] = number
                self._world.unreturned[turn] = group
            raise

    def close(self) -> None:
        """Cancel pending receives, then wait up to the timeout for sends to reach their peers.

        A `RuntimeWarning` names those that did not, or a collective on which the members disagreed
        unnoticed. Closing again does nothing.
        """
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
        what = "communicator" if self._context == 0 else f"group {self._members} of"
        closed = ", closed" if self.closed else ""
        return f"<tensorwire {what} {self._world.name!r}: rank {self.rank} of {self.size}{closed}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a communicator belongs to its process, and cannot be pickled or copied")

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

    def _shut(self, after_exception: bool) -> None:
        seconds = math.inf if self.timeout is None else self.timeout
        if after_exception:
            seconds = min(seconds, _CLOSE_SECONDS_AFTER_EXCEPTION)
        for text in self._close_within(seconds, after_exception):
            warnings.warn(text, RuntimeWarning, stacklevel=3)

    def _close_within(self, seconds: float, after_exception: bool) -> list[str]:
        """Returns what the user should be warned of."""
        if self._world.engine.forked or self._has_closed:
            return []
        self._copier = None
        try:
            if self._context == 0:
                lifetime.close_dependents(self._world, after_exception)
            sends, unflushed = self._close(seconds)
        finally:
            # If Ctrl-C came before the closing began, the exit has still to do it.
            if self._context == 0 and self._is_closed():
                self._world.release()
                if self._observer is not None:
                    self._observer.stop()
                lifetime.forget(self)
        self._has_closed = True
        texts = []
        if dispute := self._untold_disagreement():
            texts.append(f"the members of a collective disagreed, though it returned: {dispute}")
        if sends or unflushed:
            texts.append(explain.undelivered(self._world.rank, seconds, sends, unflushed))
        return texts


def init(
    rank: int | None = None,
    size: int | None = None,
    store: object | None = None,
    *,
    name: str = "default",
    timeout: float | None = 600.0,
    transport: Literal["auto", "tcp"] = "auto",
) -> Communicator:
    """Join a job, and return this rank's communicator.

    With no arguments it reads the environment of `tensorwire run`, torchrun, mpirun or Slurm;
    started alone, it has size 1. `store` is where the ranks meet: a `file://`, `tcp://` or
    `redis://` URL, a `torch.distributed.Store`, or an object with `set` and `get`. `name` tells
    apart several communicators of the same ranks. `timeout` limits the joining, and is the default
    for every blocking call. `transport="tcp"` uses TCP even between ranks on one host.
    """
    return init_on(None, rank, size, store, name=name, timeout=timeout, transport=transport)


def init_on(
    interface: str | None,
    rank: int | None,
    size: int | None,
    store: object | None,
    *,
    name: str,
    timeout: float | None,
    transport: str = "auto",
) -> Communicator:
    """`init`, on these interfaces or addresses unless `TENSORWIRE_INTERFACE` names others."""
    timeout = checked_timeout(timeout)
    chosen = settings.RankSettings()
    if transport == "auto":
        transport = settings.TRANSPORT.read()
    mesh = joining.join(
        rank, size, store, name=name, timeout=timeout, transport=transport, interface=interface
    )
    try:
        return _open(mesh, name, timeout, chosen)
    except BaseException as error:
        mesh.close()
        traceback.clear_frames(error.__traceback__)  # They may hold the engine, and its sockets.
        raise


def _open(
    mesh: joining.Mesh, name: str, timeout: float | None, chosen: settings.RankSettings
) -> Communicator:
    links = linking.connect(mesh, chosen, timeout)
    host_of, transport_of = mesh.hosts.__getitem__, links.transports.__getitem__
    world = World(name, links.engine, mesh.job, mesh.rank, host_of, transport_of, mesh.close, links)
    peer_pids = {pid for rank, pid in mesh.pids.items() if rank != mesh.rank}
    return open_world(Communicator, world, [*range(mesh.size)], timeout, chosen, peer_pids)


def open_world(
    kind: type[_Kind],
    world: World,
    members: list[int],
    timeout: float | None,
    chosen: settings.RankSettings,
    peer_pids: Collection[int] = (),
) -> _Kind:
    try:
        comm = kind(world, 0, members, timeout)
    except BlockingIOError:  # What pthread_create says.
        raise no_thread(world.rank) from None
    try:
        lifetime.close_at_exit(comm, peer_pids)
        comm._observer = Observer(Subject(comm, world.name, world.job, world.transport_of), chosen)
    except BaseException:
        comm._close_after_failure()
        raise
    return comm


def _context_of(parent: int, key: _GroupKey, number: int) -> int:
    digest = hashlib.blake2b(json.dumps([parent, key, number]).encode(), digest_size=8)
    return _core.context_from(int.from_bytes(digest.digest()), key[0] is None)
