"""Finding and authenticating the other ranks. The result is one connected socket for each.

Rank 0 leads. It puts a card with its addresses in the store, and the members call it. Once all are
there they exchange addresses through it and call each other, and rank 0 says when everyone is done.
So one rank sees who is missing or doubled, and a join succeeds for all or for none.
"""

import math
import operator
import os
import resource
import socket
import time
from dataclasses import dataclass
from typing import SupportsIndex

from tensorwire import _errors, _settings
from tensorwire._net.loop import DeadlineError
from tensorwire._net.sockets import out_of_descriptors
from tensorwire._rendezvous import blame, launchers
from tensorwire._rendezvous.clerk import Clerk
from tensorwire._rendezvous.interfaces import Interfaces
from tensorwire._rendezvous.leader import Leader
from tensorwire._rendezvous.member import Member
from tensorwire._rendezvous.party import Party, Terms
from tensorwire.stores._base import Store
from tensorwire.stores._urls import open_url
from tensorwire.stores._wrappers import as_store

PROTOCOL_VERSION = 1
"""Raise it with any change to what ranks say to each other, here or in the native core."""

_NAME_LIMIT = 1024
_SPARE_DESCRIPTORS = 10  # Listeners, the store, and waking the threads that serve it.


@dataclass
class Mesh:
    """`sockets` has a blocking stream socket for each other rank: Unix if it shares the host."""

    rank: int
    size: int
    job: str
    sockets: dict[int, socket.socket]

    def close(self) -> None:
        """Close the sockets that were not detached."""
        blame.excuse_if_peer_was_lost()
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
    started = time.monotonic()
    _check_options(name, transport)
    rank, size = launchers.identify(_integer("rank", rank, 0), _integer("size", size, 1))
    given = None if store is None or isinstance(store, str) else as_store(store)
    opened = open_url(store, may_serve=rank == 0) if isinstance(store, str) else None
    try:
        interfaces = Interfaces(interface)
        if size == 1:
            launchers.configured_store(may_serve=False)  # A malformed setting is still an error.
            return Mesh(0, 1, os.urandom(16).hex(), {})
        _check_descriptors(size)
        chosen = given or opened or launchers.find_store(rank, name)
        interfaces.store_host = chosen.host
        interfaces.reserved_ports = {getattr(chosen, "port", None), launchers.master_port()}
        terms = Terms(rank, size, name, transport, PROTOCOL_VERSION, _settings.SECRET.read())
        return _meet(terms, chosen, given is None, interfaces, started, timeout)
    except OSError as error:
        if out_of_descriptors(error):
            raise _descriptor_error(size) from None
        raise


def _meet(
    terms: Terms,
    store: Store,
    owned: bool,
    interfaces: Interfaces,
    started: float,
    timeout: float | None,
) -> Mesh:
    clerk = Clerk(store, terms.name, close_store=owned)
    party: Party = (Member if terms.rank else Leader)(terms, clerk, interfaces)
    try:
        party.loop.run(party.meet(), math.inf if timeout is None else started + timeout)
        clerk.close(failed=False)
    except DeadlineError:
        error = _errors.TimeoutError(
            f"rank {terms.rank} of {terms.size} timed out after {timeout:g} s joining "
            f"{terms.name!r}: {party.holdup()}"
        )
        party.abandon(error)
        raise error from None
    except BaseException as error:
        party.abandon(error)
        raise
    for line in party.lines.values():
        line.socket.setblocking(True)
    sockets = {peer: line.socket for peer, line in sorted(party.lines.items())}
    return Mesh(terms.rank, terms.size, party.job, sockets)


def _check_options(name: str, transport: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if len(name) > _NAME_LIMIT:
        raise ValueError(f"name has {len(name)} characters; the limit is {_NAME_LIMIT}")
    if transport not in ("auto", "tcp"):
        raise ValueError(f"transport must be 'auto' or 'tcp', not {transport!r}")


def _integer(what: str, value: object, lowest: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    if operator.index(value) < lowest:
        raise ValueError(f"{what} must be at least {lowest}, not {value}")
    return operator.index(value)


def _check_descriptors(size: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except FileNotFoundError:
        in_use = 0
    if in_use + size + _SPARE_DESCRIPTORS > limit:
        raise _descriptor_error(size)


def _descriptor_error(size: int) -> _errors.Error:
    return _errors.Error(
        f"too many open files: a job of size {size} needs up to {3 * size + _SPARE_DESCRIPTORS} "
        "file descriptors in each rank, besides those it has open, and the limit is "
        f"{resource.getrlimit(resource.RLIMIT_NOFILE)[0]}. Raise it with `ulimit -n`"
    )
