"""`tw.init` and the communicator. Sending and receiving are native; collectives are mixed in."""

import hashlib
import json
import math
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self, SupportsIndex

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

_shared_list: Callable[[tuple[int, ...]], list[int]] = lru_cache(maxsize=512)(list)


@dataclass(frozen=True, eq=False)
class World:
    """What a communicator from `init` shares with all its groups."""

    name: str
    engine: _core.Engine
    mesh: joining.Mesh
    links: linking.Links
    grouping: "locks.RLock" = field(default_factory=locks.new_rlock)
    unreturned: "dict[tuple[str, int], Communicator]" = field(default_factory=dict)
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
        self._groups_made: dict[str, int] = {}
        self._observer: Observer | None = None
        self._copier: Communicator | None = None  # An idle group, for `copy_tree`.
        self._has_closed = False
        placement = place(members.index(world.mesh.rank), [world.mesh.hosts[m] for m in members])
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
        return self._world.links.transports[self._members[checked_rank(peer, self.size)]]

    def stats(self) -> dict[str, Any]:
        """This rank's counters, such as `bytes_sent` and `seconds_waited`, as plain data.

        `peers` has them for each member. A communicator and its groups count together.
        """
        return stats(self, self._world.links.transports)

    def group(self, ranks: Iterable[SupportsIndex], name: str = "") -> "Communicator":
        """Return at once a communicator of these ranks, numbered in list order, with its own tags.

        Only members call it. A member's nth call with the same ranks and name joins the others'
        nth. Closing or dropping a group leaves its parent open.
        """
        if not isinstance(name, str):
            raise TypeError(f"a group's name must be a str, not {name!r}")
        chosen = [checked_rank(rank, self.size) for rank in ranks]
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"a rank appears twice in the group {chosen}")
        if self.rank not in chosen:
            raise ValueError(f"rank {self.rank} is not a member of the group {chosen}")
        if self.closed:
            raise errors.ClosedError("cannot make a group: the communicator is closed")
        key = json.dumps([self._context, chosen, name])
        members = [self._members[rank] for rank in chosen]
        # A call that raises, by Ctrl-C say, does not count. It leaves its group for the next one,
        # because dropping that would close it.
        group = None
        try:
            with self._world.grouping:
                number = self._groups_made.setdefault(key, 0)
                group = self._world.unreturned.setdefault(
                    (key, number), Communicator.__new__(Communicator)
                )
                if not group.size:
                    context = _context_of(key, number)
                    Communicator.__init__(group, self._world, context, members, self.timeout)
                self._groups_made[key] = number + 1
                del self._world.unreturned[key, number]
            return group
        except BaseException:
            if group is not None and self._groups_made[key] == number + 1:
                self._groups_made[key] = number
                self._world.unreturned[key, number] = group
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
        return self._world.mesh.job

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
                self._world.mesh.close()
                if self._observer is not None:
                    self._observer.stop()
                lifetime.forget(self)
        self._has_closed = True
        texts = []
        if dispute := self._untold_disagreement():
            texts.append(f"the members of a collective disagreed, though it returned: {dispute}")
        if sends or unflushed:
            texts.append(explain.undelivered(self._world.mesh.rank, seconds, sends, unflushed))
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
    world = World(name, links.engine, mesh, links)
    try:
        comm = Communicator(world, 0, [*range(mesh.size)], timeout)
    except BlockingIOError:  # What pthread_create says.
        raise no_thread(mesh.rank) from None
    try:
        lifetime.close_at_exit(comm, {pid for rank, pid in mesh.pids.items() if rank != mesh.rank})
        comm._observer = Observer(Subject(comm, name, mesh.job, links.transports), chosen)
    except BaseException:
        comm._close_after_failure()
        raise
    return comm


def _context_of(key: str, number: int) -> int:
    digest = hashlib.blake2b(f"{key}{number}".encode(), digest_size=8)
    return _core.context_from(int.from_bytes(digest.digest()))
