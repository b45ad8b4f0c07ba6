"""Finding and authenticating the other ranks. The result is one connected socket for each.

Rank 0 leads. It puts its address in the store, and the members call it. Once all are there
they exchange addresses through it and call each other, and rank 0 says when everyone is done.
So one rank sees who is missing or doubled, and a join succeeds for all or for none.
"""

import os
import socket
from dataclasses import dataclass, field

from tensorwire._base import errors
from tensorwire._base.arguments import checked_integer
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap import failure_cause, launchers
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.leader import Leader
from tensorwire._bootstrap.member import Member
from tensorwire._bootstrap.needs import LARGEST_SIZE, TELLING_S, Needs, no_thread
from tensorwire._bootstrap.net import descriptors
from tensorwire._bootstrap.net.connection import Connection
from tensorwire._bootstrap.net.loop import DeadlineError
from tensorwire._bootstrap.net.sockets import out_of_descriptors
from tensorwire._bootstrap.role import JoinConfig, JoinRole
from tensorwire._bootstrap.store_worker import StoreWorker
from tensorwire._bootstrap.venue import Venue, check_options, named_store

PROTOCOL_VERSION = 6
"""Raise it with any change to what ranks say to each other, here or in the native core."""


@dataclass
class Mesh:
    """`sockets` has a blocking stream socket for each other rank: Unix if it shares the host."""

    rank: int
    size: int
    job: str
    sockets: dict[int, socket.socket]
    needs: Needs
    pids: dict[int, int]
    """Each rank's process id, as it knows it."""
    hosts: list[int]
    """For each rank, the lowest rank on its host."""
    ids: list[str]
    """Those of the ranks' addresses."""
    published: str = ""
    """The secret that rank 0 put in the store, if any."""
    connections: dict[int, Connection] = field(default_factory=dict)
    """Those that the sockets belong to. An encrypted socket is of no use without its own."""

    def close(self) -> None:
        """Close the sockets that were not detached."""
        failure_cause.excuse_if_peer_was_lost()
        for sock in self.sockets.values():
            sock.close()


def join(
    rank: int | None,
    size: int | None,
    store: object | None,
    *,
    name: str,
    timeout: float | None,
    transport: str,
    interface: str | None = None,
    elastic: bool = False,
) -> Mesh:
    """`interface` is an adapter's choice of interfaces or addresses. Our setting overrules it."""
    deadline = Deadline(timeout)
    check_options(name, transport)
    rank = None if rank is None else checked_integer("rank", rank)
    size = None if size is None else checked_integer("size", size, 1)
    rank, size = launchers.identify(rank, size, store)
    with descriptors.room_for(Needs.most(size)) as in_use:
        needs = Needs(rank, size, in_use)
        if size > LARGEST_SIZE:
            raise needs.shortage()
        try:
            if size == 1:
                # It needs none of these, but a malformed one is still wrong.
                named_store(store, may_serve=True)
                Interfaces(interface)
                launchers.configured_store(may_serve=False)
                return alone()
            venue = Venue.find(store, name, transport, interface, size=size, may_serve=rank == 0)
            config = JoinConfig(
                rank, size, name, transport, PROTOCOL_VERSION, venue.secret, needs, elastic
            )
            worker = StoreWorker(venue.store, name, close_store=venue.owns_store)
        except OSError as error:
            if out_of_descriptors(error):
                raise needs.shortage() from None
            raise
        return _meet(config, worker, venue.interfaces, deadline)


def alone() -> Mesh:
    job = os.urandom(16).hex()
    return Mesh(0, 1, job, {}, Needs(0, 1, descriptors.in_use()), {}, [0], [job])


def _meet(
    config: JoinConfig, worker: StoreWorker, interfaces: Interfaces, deadline: Deadline
) -> Mesh:
    end = deadline.end
    role: JoinRole | None = None
    try:
        role = (Member if config.rank else Leader)(config, worker, interfaces)
        if not worker.start():
            role.handicap = no_thread(config.rank)
        if not config.needs.are_met(local_peers=0):
            role.handicap = config.needs.shortage()
        if role.handicap:  # It goes on only to tell the others.
            end = min(end, Deadline(TELLING_S).end)
        role.loop.run(role.meet(), end)
        worker.close(failed=False)
        for connection in role.connections.values():
            connection.socket.setblocking(True)
        sockets = {peer: connection.socket for peer, connection in sorted(role.connections.items())}
        return Mesh(
            config.rank,
            config.size,
            role.job,
            sockets,
            config.needs,
            role.pids,
            role.hosts,
            role.ids,
            role.published,
            role.connections,
        )
    except BaseException as error:
        if role is None:
            worker.close(failed=True)
            raise
        cause = error
        try:
            cause = _cause(error, role, deadline.seconds)
        finally:
            role.abandon(cause)
        if cause is error:
            raise
        raise cause from None


def _cause(error: BaseException, role: JoinRole, timeout: float | None) -> BaseException:
    config = role.config
    if role.handicap and isinstance(error, Exception):
        return role.handicap
    if out_of_descriptors(error):
        return config.needs.shortage()
    if isinstance(error, DeadlineError):
        return errors.TimeoutError(
            f"rank {config.rank} of {config.size} timed out after {timeout:g} s joining "
            f"{config.name!r}: {role.holdup()}"
        )
    return error
