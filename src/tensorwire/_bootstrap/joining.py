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
from tensorwire._bootstrap.secret import secret_for
from tensorwire._bootstrap.store_worker import StoreWorker
from tensorwire.stores._urls import open_url
from tensorwire.stores._wrappers import as_store

PROTOCOL_VERSION = 4
"""Raise it with any change to what ranks say to each other, here or in the native core."""

_NAME_LIMIT = 1024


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
) -> Mesh:
    """`interface` is an adapter's choice of interfaces or addresses. Our setting overrules it."""
    deadline = Deadline(timeout)
    _check_options(name, transport)
    rank = None if rank is None else checked_integer("rank", rank)
    size = None if size is None else checked_integer("size", size, 1)
    rank, size = launchers.identify(rank, size, store)
    with descriptors.room_for(Needs.most(size)) as in_use:
        needs = Needs(rank, size, in_use)
        if size > LARGEST_SIZE:
            raise needs.shortage()
        try:
            given = None if store is None or isinstance(store, str) else as_store(store)
            opened = open_url(store, may_serve=rank == 0) if isinstance(store, str) else None
            interfaces = Interfaces(interface)
            if size == 1:
                launchers.configured_store(may_serve=False)  # A malformed setting is still wrong.
                return Mesh(0, 1, os.urandom(16).hex(), {}, needs, {}, [0])
            chosen = given or opened or launchers.find_store(rank, name)
            interfaces.store_host = chosen.host
            master_port = launchers.master_if_valid()[1]
            interfaces.reserved_ports = {getattr(chosen, "port", None), master_port}
            secret = secret_for(chosen, size)
            config = JoinConfig(rank, size, name, transport, PROTOCOL_VERSION, secret, needs)
            worker = StoreWorker(chosen, name, close_store=given is None)
        except OSError as error:
            if out_of_descriptors(error):
                raise needs.shortage() from None
            raise
        return _meet(config, worker, interfaces, deadline)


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


def _check_options(name: str, transport: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if len(name) > _NAME_LIMIT:
        raise ValueError(f"name has {len(name)} characters; the limit is {_NAME_LIMIT}")
    if transport not in ("auto", "tcp"):
        raise ValueError(f"transport must be 'auto' or 'tcp', not {transport!r}")
