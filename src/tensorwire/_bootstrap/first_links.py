"""Turning a join's sockets into an engine with a link to every rank."""

import socket
import traceback

from tensorwire import _core
from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._base.settings import RankSettings
from tensorwire._bootstrap.joining import Mesh
from tensorwire._bootstrap.linking import Links, is_on_this_host, start, tell_of_failure
from tensorwire._bootstrap.net import descriptors
from tensorwire._bootstrap.net.loop import Loop
from tensorwire._bootstrap.net.sockets import out_of_descriptors

_ENGINE_DESCRIPTORS = 12

_Sockets = dict[int, socket.socket]  # By peer.


def connect(
    mesh: Mesh, settings: RankSettings, timeout: float | None, elastic: bool = False
) -> Links:
    """Take over the mesh's sockets, and start an engine on them.

    An elastic job has begun by now, so a rank that fails is merely lost.
    """
    unspoken = {peer: sock for peer, sock in mesh.sockets.items() if sock.family == socket.AF_UNIX}
    try:
        with descriptors.room_for(len(unspoken) + _ENGINE_DESCRIPTORS):
            return Loop().run(_connect(mesh, settings, timeout, unspoken, elastic))
    except BaseException as error:
        # While the traceback holds the half-made engine, its sockets stay open and its peers wait.
        traceback.clear_frames(error.__traceback__)
        cause = mesh.needs.shortage() if out_of_descriptors(error) else error
        tell_of_failure(unspoken.values(), mesh.rank, cause)
        if cause is error:
            raise
        raise cause from None


async def _connect(
    mesh: Mesh, settings: RankSettings, timeout: float | None, unspoken: _Sockets, elastic: bool
) -> Links:
    """`unspoken` keeps the local peers that still wait for our hello."""
    deadline = Deadline(None if timeout is None else max(timeout, 10))
    engine = _core.Engine(mesh.rank, mesh.size, settings.budget, settings.recycle_limit)
    links = Links(engine, mesh.rank, settings, dict(enumerate(mesh.hosts)))
    ranks_here = 1 + sum(map(is_on_this_host, mesh.sockets.values()))
    try:
        if unspoken:
            links.prepare_memory(ranks_here)
        # Every rank takes its peers in ascending order, so these exchanges cannot deadlock.
        for peer, sock in sorted(mesh.sockets.items()):
            sock.setblocking(False)
            try:
                await links.attach(peer, mesh.connections.pop(peer), ranks_here, deadline.end)
            except errors.Error as error:
                if not elastic:
                    raise
                engine.drop(peer, str(error), False)
                sock.close()
            except TimeoutError:
                raise errors.TimeoutError(
                    f"rank {mesh.rank} timed out waiting for rank {peer} to set up shared memory"
                ) from None
            finally:
                if links.has_greeted(peer):
                    del unspoken[peer]
        start(engine, mesh.rank, links.is_crowded(range(mesh.size)))
    except BaseException:
        links.close()
        raise
    return links
