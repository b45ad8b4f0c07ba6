"""`tw.init` and the communicator. Sending and receiving are native; collectives are mixed in."""

import hashlib
import json
import math
import numbers
import operator
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex

from tensorwire import _core
from tensorwire._base import errors, lifetime, locks, settings
from tensorwire._bootstrap import joining, linking
from tensorwire._bootstrap.needs import no_thread
from tensorwire._comm import explain
from tensorwire._comm.collectives import Collectives
from tensorwire._comm.observe import Observer, ObserverSettings, Subject, stats

_CLOSE_SECONDS_AFTER_EXCEPTION = 1.0


@dataclass(frozen=True)
class World:
    """What a communicator from `init` shares with all its groups."""

    name: str
    engine: _core.Engine
    mesh: joining.Mesh
    transports: list[str]
    links: linking.Links


class Communicator(Collectives):
    """A rank's handle on a job, or on a group within one. Any thread may call any method.

    Get one from `tw.init()` or `group()`. Use it as a context manager, or `close()` it.
    """

    __module__ = "tensorwire"

    def __init__(
        self, world: World, context: int, members: list[int], timeout: float | None
    ) -> None:
        self._world = world
        self._context = context
        self._members = members
        self._timeout = timeout
        self._groups_made: dict[str, int] = {}
        self._unreturned: dict[tuple[str, int], Communicator] = {}
        self._grouping = locks.new_rlock()
        self._observer: Observer | None = None
        # Last, so that one which has a size is whole.
        super().__init__(world.engine, context, members, timeout, context == 0)

    @property
    def timeout(self) -> float | None:
        """Seconds that a blocking call waits unless it is given its own `timeout`."""
        return self._timeout

    @property
    def lost(self) -> frozenset[int]:
        """The ranks that have exited, closed or stopped answering. Loss is permanent."""
        return frozenset(self._lost())

    @property
    def closed(self) -> bool:
        return self._world.engine.forked or self._is_closed()

    def transport(self, peer: SupportsIndex) -> str:
        """How messages travel to `peer`: "self", "shm" or "tcp"."""
        return self._world.transports[self._members[self._member(peer)]]

    def stats(self) -> dict[str, Any]:
        """This rank's counters, such as `messages_sent` and `bytes_received`, as plain data.

        `peers` has them for each member. A communicator and its groups count together.
        """
        return stats(self, self._world.transports)

    def group(self, ranks: Iterable[SupportsIndex], name: str = "") -> "Communicator":
        """Return at once a communicator of these ranks, numbered in list order, with its own tags.

        Only members call it. A member's nth call with the same ranks and name joins the others'
        nth. Closing or dropping a group leaves its parent open.
        """
        if not isinstance(name, str):
            raise TypeError(f"a group's name must be a str, not {name!r}")
        chosen = [self._member(rank) for rank in ranks]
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
            with self._grouping:
                number = self._groups_made.setdefault(key, 0)
                group = self._unreturned.setdefault(
                    (key, number), Communicator.__new__(Communicator)
                )
                if not group.size:
                    context = _context_of(key, number)
                    Communicator.__init__(group, self._world, context, members, self._timeout)
                self._groups_made[key] = number + 1
                del self._unreturned[key, number]
            return group
        except BaseException:
            if group is not None and self._groups_made[key] == number + 1:
                self._groups_made[key] = number
                self._unreturned[key, number] = group
            raise

    def close(self) -> None:
        """Cancel pending receives, then wait up to the timeout for sends to reach their peers.

        A `RuntimeWarning` names those that did not, or a collective on which the members disagreed
        unnoticed. Closing again does nothing.
        """
        self._shut(after_exception=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._shut(lifetime.is_failure(error))

    def __repr__(self) -> str:
        what = "communicator" if self._context == 0 else f"group {self._members} of"
        closed = ", closed" if self.closed else ""
        return f"<tensorwire {what} {self._world.name!r}: rank {self.rank} of {self.size}{closed}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a communicator belongs to its process, and cannot be pickled or copied")

    def _member(self, rank: SupportsIndex) -> int:
        if isinstance(rank, bool) or not isinstance(rank, SupportsIndex):
            raise TypeError(f"a rank must be an integer, not {rank!r}")
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(
                f"{rank} is not a rank of this communicator, whose ranks are 0 to {self.size - 1}"
            )
        return operator.index(rank)

    def _shut(self, after_exception: bool) -> None:
        if self._world.engine.forked:
            return
        seconds = math.inf if self._timeout is None else self._timeout
        if after_exception:
            seconds = min(seconds, _CLOSE_SECONDS_AFTER_EXCEPTION)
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
        if disagreement := self._untold_disagreement():
            text = f"the members of a collective disagreed, though it returned: {disagreement}"
            warnings.warn(text, RuntimeWarning, stacklevel=3)
        if sends or unflushed:
            text = explain.undelivered(self._world.mesh.rank, seconds, sends, unflushed)
            warnings.warn(text, RuntimeWarning, stacklevel=3)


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
    return join(rank, size, store, name=name, timeout=timeout, transport=transport)


def join(
    rank: int | None,
    size: int | None,
    store: object | None,
    *,
    name: str,
    timeout: float | None,
    transport: str,
    interface: str | None = None,
) -> Communicator:
    """`init`, with an adapter's choice of network interface."""
    timeout = _checked_timeout(timeout)
    link_settings = linking.LinkSettings.read()
    observing = ObserverSettings.read()
    if transport == "auto":
        transport = settings.TRANSPORT.read()
    mesh = joining.join(
        rank, size, store, name=name, timeout=timeout, transport=transport, interface=interface
    )
    try:
        return _open(mesh, name, timeout, link_settings, observing)
    except BaseException as error:
        mesh.close()
        traceback.clear_frames(error.__traceback__)  # They may hold the engine, and its sockets.
        raise


def _open(
    mesh: joining.Mesh,
    name: str,
    timeout: float | None,
    link_settings: linking.LinkSettings,
    observing: ObserverSettings,
) -> Communicator:
    links = linking.connect(mesh, link_settings, timeout)
    world = World(name, links.engine, mesh, links.transports, links)
    try:
        comm = Communicator(world, 0, [*range(mesh.size)], timeout)
    except BlockingIOError:  # What pthread_create says.
        raise no_thread(mesh.rank) from None
    try:
        lifetime.close_at_exit(comm, {pid for rank, pid in mesh.pids.items() if rank != mesh.rank})
        comm._observer = Observer(Subject(comm, name, mesh.job, links.transports), observing)
    except BaseException:
        comm._shut(after_exception=True)
        raise
    return comm


def _context_of(key: str, number: int) -> int:
    digest = hashlib.blake2b(f"{key}{number}".encode(), digest_size=8)
    return int.from_bytes(digest.digest()) & ~1 or 2


def _checked_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return None if float(timeout) == math.inf else float(timeout)
