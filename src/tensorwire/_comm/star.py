"""`tw.listen` and `tw.connect`, whose communicators form a star around the server."""

import socket
import traceback
from typing import TYPE_CHECKING, Self, SupportsIndex

from tensorwire._base import errors, lifetime, threads
from tensorwire._base.arguments import checked_integer, checked_rank, checked_timeout
from tensorwire._base.deadline import Deadline
from tensorwire._base.sentinels import DEFAULT, Timeout
from tensorwire._bootstrap import linking
from tensorwire._bootstrap.needs import no_thread
from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.star.address import split_address
from tensorwire._bootstrap.star.calling import Caller
from tensorwire._bootstrap.star.hosting import Guest, Host, Limits
from tensorwire._bootstrap.star.terms import Terms
from tensorwire._comm.collectives.placement import numbered
from tensorwire._comm.communicator import Communicator, World, open_world
from tensorwire._core import Request

if TYPE_CHECKING:
    from concurrent.futures import Future

_MOST_BYTES = 1 << 60
_PRUNED_EVERY = 1024


class _Star(Communicator):
    __slots__ = ()

    @property
    def address(self) -> str:
        """What a client passes to `tw.connect`."""
        return self._world.name

    @property
    def hosts(self) -> tuple[int, ...]:
        """0 for each rank that is known to share the server's host. Each other has its own."""
        return numbered(map(self._world.host_of, range(self.size)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        await asyncio.to_thread(self._shut, lifetime.is_failure(error))

    def _duplicate(self, name: str = "") -> Communicator:
        return self._new_group(None, self._members, name)

    def _members_at(self, ranks: list[int]) -> list[int]:
        if len(ranks) > 1 and (len(ranks) > 2 or 0 not in ranks):
            raise ValueError(
                f"a group of a server has the server, rank 0, and one client; it cannot be {ranks}"
            )
        return ranks


class ServerCommunicator(_Star):
    """A server, from `tw.listen`. It is rank 0, and its `size` grows by one with each client."""

    __module__ = "tensorwire"
    __slots__ = ("_pruned_at",)

    @property
    def peers(self) -> frozenset[int]:
        """The ranks of the clients that are connected."""
        return frozenset(self._clients())

    @property
    def lost(self) -> frozenset[int]:
        """The ranks of all the clients that have gone."""
        ever = frozenset(range(1, self.size))
        return (ever - self.peers).union(self._lost())

    def accept(self, *, timeout: Timeout = DEFAULT) -> int:
        """Return the rank of the next new client, which may have left again since.

        Each client is returned once, in the order of their coming. Messages flow without it.
        """
        return self._admission()._wait_or_withdraw(timeout)

    def iaccept(self) -> Request[int]:
        """Start an `accept`, and return its Request."""
        return self._admission()

    def disconnect(self, rank: SupportsIndex, reason: str = "") -> None:
        """End a client's connection at once. Each side then sees the other as lost."""
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a str, not {reason!r}")
        text = reason[:500].encode(errors="replace").decode() or "no reason was given"
        self._disconnect(checked_rank(rank, self.size), text)

    def discard_leftovers(self) -> int:
        """Drop the messages of clients that have gone, in every group, and return how many."""
        return self._discard_leftovers()

    def __repr__(self) -> str:
        return f"<tensorwire server at {self.address}{', closed' * self.closed}>"

    def _members_at(self, ranks: list[int]) -> list[int]:
        self._prune_counts()
        return super()._members_at(ranks)

    def _prune_counts(self) -> None:
        """Those of the groups with clients that the engine has forgotten."""
        if len(self._groups_made) < getattr(self, "_pruned_at", 0) * 2 + _PRUNED_EVERY:
            return
        known = self._waited()[0].keys()

        def prune() -> None:
            for key in [*self._groups_made]:
                if not known >= set(key[0] or ()):
                    del self._groups_made[key]

        with self._world.grouping:
            prune()
        self._pruned_at = len(self._groups_made)


class ClientCommunicator(_Star):
    """A client of a server, from `tw.connect`. It talks to rank 0, and is the last of `size`."""

    __module__ = "tensorwire"
    __slots__ = ()

    def __repr__(self) -> str:
        return f"<tensorwire client of {self.address}: rank {self.rank}{', closed' * self.closed}>"


def listen(
    address: str,
    *,
    secret: str | bytes | None = None,
    timeout: float | None = 600.0,
    max_clients: int = 4096,
    max_message_bytes: int = 4 << 30,
    max_backlog_bytes: int = 1 << 30,
) -> ServerCommunicator:
    """Serve clients that come and go at `tcp://host:port`, as rank 0. Port 0 picks a free one.

    `secret` is by default `TENSORWIRE_SECRET`. Without any, only this user's processes on this
    host can connect. `timeout` is the default for every blocking call. A client may send messages
    of up to `max_message_bytes`, and is disconnected if it lets more than `max_backlog_bytes` of
    the server's sends pile up.
    """
    timeout, terms = checked_timeout(timeout), Terms.of(secret)
    limits = Limits(
        checked_integer("max_clients", max_clients, 1),
        checked_integer("max_message_bytes", max_message_bytes, 0, _MOST_BYTES),
        checked_integer("max_backlog_bytes", max_backlog_bytes, 0, _MOST_BYTES),
    )
    name, port = split_address(address, listening=True)
    try:
        return _open_server(name, port, terms, limits, timeout)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They may hold the engine, and the port.
        raise


def _open_server(
    name: str, port: int, terms: Terms, limits: Limits, timeout: float | None
) -> ServerCommunicator:
    host = Host(name, port, terms, limits)
    try:
        guests, unknown = host.guests, Guest("", False)
        world = World(
            host.address,
            host.engine,
            host.job,
            0,
            host_of=lambda rank: 0 if guests.get(rank, unknown).is_local else rank,
            transport_of=lambda rank: guests.get(rank, unknown).transport,
            release=host.close,
        )
        server = open_world(ServerCommunicator, world, [0], timeout, terms.settings)
    except BaseException:
        host.close()
        raise
    try:
        server._close_before(lambda after_failure: host.close())
        host.open(server)
    except BaseException:
        server.abort()
        raise
    return server


def connect(
    address: str, *, secret: str | bytes | None = None, timeout: float | None = 600.0
) -> ClientCommunicator:
    """Become a client of the server at `tcp://host:port`, trying until it answers.

    `secret` is by default `TENSORWIRE_SECRET`. `timeout` limits the connecting, and is the default
    for every blocking call.
    """
    terms = Terms.of(secret)
    return _connect(Caller(*split_address(address, listening=False), terms), terms, timeout)


async def aconnect(
    address: str, *, secret: str | bytes | None = None, timeout: float | None = 600.0
) -> ClientCommunicator:
    """`connect`, without blocking the event loop."""
    import asyncio
    from concurrent.futures import Future

    timeout, terms = checked_timeout(timeout), Terms.of(secret)
    caller = Caller(*split_address(address, listening=False), terms)
    outcome: Future[ClientCommunicator] = Future()
    outcome.set_running_or_notify_cancel()
    waiting, given_up = sockets.pair()

    def run() -> None:
        with given_up:
            try:
                outcome.set_result(_connect(caller, terms, timeout, given_up))
            except BaseException as error:
                outcome.set_exception(error)

    with waiting:
        # A thread of its own, since many may wait for long, and the loop's executor has few.
        try:
            threads.Daemon("tensorwire-connect", run).start()
        except RuntimeError:
            given_up.close()
            raise no_thread(0) from None
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            outcome.add_done_callback(_abort_unwanted)
            raise


def _abort_unwanted(outcome: "Future[ClientCommunicator]") -> None:
    if outcome.exception() is None:
        outcome.result().abort()


def _connect(
    caller: Caller, terms: Terms, timeout: float | None, given_up: socket.socket | None = None
) -> ClientCommunicator:
    deadline = Deadline(timeout)
    terms.settings.status = False  # Its server answers for it.
    while True:
        try:
            client = _open_client(caller, terms, deadline, given_up)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They may hold the engine, and its socket.
            raise
        try:
            # Or the server could be told of this rank by other means, and not know it yet.
            client._admission()._wait_or_withdraw(deadline.left(grace=1))
        except BaseException as error:
            client.abort()
            if isinstance(error, errors.PeerLostError) and not deadline.has_passed():
                continue
            if isinstance(error, errors.PeerLostError | errors.TimeoutError):
                raise caller.timed_out(deadline) from None
            raise
        return client


def _open_client(
    caller: Caller, terms: Terms, deadline: Deadline, given_up: socket.socket | None
) -> ClientCommunicator:
    engine, rank, job, transport, is_local = caller.call(deadline, given_up)
    linking.start(engine, rank, crowded=False)  # The server will say.
    transports = {0: transport, rank: "self"}
    world = World(
        caller.url,
        engine,
        job,
        rank,
        host_of=lambda peer: 0 if peer == rank and is_local else peer,
        transport_of=lambda peer: transports.get(peer, ""),
    )
    return open_world(ClientCommunicator, world, [0, rank], deadline.seconds, terms.settings)
