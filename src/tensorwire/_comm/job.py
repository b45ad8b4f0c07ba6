"""`tw.init` and `tw.join`: becoming a member of a job."""

import dataclasses
import traceback
from typing import TYPE_CHECKING, Literal

from tensorwire._base import settings
from tensorwire._base.arguments import checked_timeout
from tensorwire._bootstrap import failure_cause, first_links, joining, launchers, linking, restarts
from tensorwire._bootstrap.roster import Roster
from tensorwire._bootstrap.venue import Venue, check_options
from tensorwire._comm.communicator import Communicator, World, open_world
from tensorwire._comm.regroup.membership import Membership
from tensorwire._comm.regroup.standing import Standing

if TYPE_CHECKING:
    from tensorwire._bootstrap.elastic.applicant import Admitted


def init(
    rank: int | None = None,
    size: int | None = None,
    store: object | None = None,
    *,
    name: str = "default",
    timeout: float | None = 600.0,
    transport: Literal["auto", "tcp"] = "auto",
    elastic: bool = False,
) -> Communicator:
    """Join a job, and return this rank's communicator.

    With no arguments it reads the environment of `tensorwire run`, torchrun, mpirun or Slurm;
    started alone, it has size 1. `store` is where the ranks meet: a `file://`, `tcp://` or
    `redis://` URL, a `torch.distributed.Store`, or an object with `set` and `get`. `name` tells
    apart several communicators of the same ranks. `timeout` limits the joining, and is the default
    for every blocking call. `transport="tcp"` uses TCP even between ranks on one host.

    With `elastic=True` on every rank, the job keeps listening, and `regroup` admits processes that
    call `tw.join`. In a rank that `tensorwire run --restarts` has replaced, this is `tw.join`.
    """
    if not isinstance(elastic, bool):
        raise TypeError(f"elastic must be True or False, not {elastic!r}")
    if elastic and restarts.is_replacement():
        return join(store, name=name, timeout=timeout, transport=transport)
    return _found(None, rank, size, store, name, timeout, transport, elastic)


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
    return _found(interface, rank, size, store, name, timeout, transport, elastic=False)


def join(
    store: object | None = None,
    *,
    name: str = "default",
    timeout: float | None = 600.0,
    transport: Literal["auto", "tcp"] = "auto",
) -> Communicator:
    """Return a communicator of size 1, whose first `regroup()` waits until a job admits it.

    That job is the one begun by `tw.init(elastic=True)` with this `store` and `name`. It need not
    have begun yet. The arguments are as in `tw.init`.
    """
    from tensorwire._comm.regroup.newcomer import Candidacy

    timeout, chosen = checked_timeout(timeout), settings.RankSettings()
    check_options(name, transport)
    venue = Venue.find(store, name, _transport(transport))
    mesh = joining.alone()
    links = first_links.connect(mesh, chosen, timeout)
    links.engine.want_regroup(True)
    world = _world(name, mesh.job, links, Candidacy(venue, chosen, _open_admitted))
    return open_world(Communicator, world, [0], timeout, chosen)


def _transport(given: str) -> str:
    return settings.TRANSPORT.read() if given == "auto" else given


def _found(
    interface: str | None,
    rank: int | None,
    size: int | None,
    store: object | None,
    name: str,
    timeout: float | None,
    transport: str,
    elastic: bool,
) -> Communicator:
    timeout, chosen = checked_timeout(timeout), settings.RankSettings()
    transport = _transport(transport)
    mesh = joining.join(
        rank,
        size,
        store,
        name=name,
        timeout=timeout,
        transport=transport,
        interface=interface,
        elastic=elastic,
    )
    try:
        venue = None
        if elastic:
            restarts.note_membership()
            venue = _venue_of(mesh, store, name, transport)
        links = first_links.connect(mesh, chosen, timeout, elastic)
        # A generator, since Ctrl-C in a loop of this frame could skip the clean-up below.
        pids = {*(pid for peer, pid in mesh.pids.items() if peer != mesh.rank)}
        return _open(name, Roster.of_founders(mesh.job, mesh.ids), links, venue, timeout, pids)
    except BaseException as error:
        mesh.close()
        traceback.clear_frames(error.__traceback__)  # They may hold the engine, and its sockets.
        raise


def _venue_of(mesh: joining.Mesh, store: object | None, name: str, transport: str) -> Venue | None:
    try:
        venue = Venue.find(store, name, transport, size=mesh.size)
    except launchers.NoStoreError:  # A script that was started alone, where nobody could find it.
        return None
    published = mesh.published if mesh.size > 1 else venue.secret.to_publish()
    return dataclasses.replace(venue, published=published)


def _open_admitted(admitted: "Admitted", timeout: float | None) -> Communicator:
    venue, roster, links = admitted
    try:
        links.engine.set_crowded(links.is_crowded(roster.members))
        return _open(venue.name, roster, links, venue, timeout, set())
    except BaseException:
        links.abandon()
        raise


def _open(
    name: str,
    roster: Roster,
    links: linking.Links,
    venue: Venue | None,
    timeout: float | None,
    peer_pids: set[int],
) -> Communicator:
    if venue is None:
        links.close()
    membership = Membership(roster, links)
    world = _world(name, roster.job, links, membership)
    try:
        comm = open_world(
            Communicator, world, roster.members, timeout, links.settings, peer_pids, roster
        )
    except BaseException:
        links.close()
        raise
    try:
        if venue is not None:
            membership.open_door(venue)
    except BaseException:
        comm.abort()
        raise
    return comm


def _world(name: str, job: str, links: linking.Links, standing: Standing) -> World:
    def release() -> None:
        failure_cause.excuse_if_peer_was_lost()
        standing.close()

    return World(
        name,
        links.engine,
        job,
        links.member,
        links.host_of,
        links.transport_of,
        release,
        links,
        standing,
    )
