"""The server's side: one thread, which admits every client and hands its link to the engine."""

import os
import socket
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from tensorwire import _core
from tensorwire._base import threads
from tensorwire._base.deadline import Deadline
from tensorwire._base.settings import size_text
from tensorwire._bootstrap import cgroups, linking, yama
from tensorwire._bootstrap.joining import PROTOCOL_VERSION
from tensorwire._bootstrap.needs import no_thread
from tensorwire._bootstrap.net import descriptors, sockets
from tensorwire._bootstrap.net.connection import Connection, Message
from tensorwire._bootstrap.net.handshake import PATIENCE_S, Acceptor, Authenticator, accept_until
from tensorwire._bootstrap.net.loop import Loop
from tensorwire._bootstrap.star import address, terms

_HELLO_BYTES = 4096
_MOST_UNHEARD = 256
_LAST_RANK = 2**31 - 3
_DESCRIPTORS_PER_CLIENT = 3
_SPARE_DESCRIPTORS = 32
_CLIENTS_PER_RAISE = 64
_FORGETTING_PERIOD = 1024  # In clients.


@dataclass(frozen=True)
class Limits:
    clients: int
    message_bytes: int
    backlog_bytes: int


class Guest(NamedTuple):
    transport: str
    is_local: bool


class Host:
    """Making one binds the address. Clients are admitted from `open` until `close`."""

    def __init__(self, host: str, port: int, chosen: terms.Terms, limits: Limits) -> None:
        self.job = os.urandom(16).hex()
        self.guests = {0: Guest("self", True)}
        """By rank, with some that have gone."""
        self._terms, self._limits = chosen, limits
        self._unix_name = f"tensorwire-{os.urandom(16).hex()}"
        self._own_secret = os.urandom(32).hex().encode()
        """For this user's processes that have none, and want TCP."""
        # It lets any user prove the empty secret. `_serve` then turns other users away.
        self._authenticator = Authenticator(terms.LABEL, self._own_secret, *chosen.secrets)
        self._probe = linking.new_probe()
        self._unheard: dict[Connection, None] = {}
        self._room_for = 0
        self._thread: threads.Daemon | None = None
        with ExitStack() as stack:
            self._listeners, self.address = address.listen_at(host, port, any(chosen.secrets))
            for listener in self._listeners:
                stack.enter_context(listener)
            self._listeners.append(stack.enter_context(sockets.listen(self._unix_name)))
            self._stop, self._stopped = map(stack.enter_context, sockets.pair())
            self.engine = _core.Engine(0, 1, chosen.settings.budget, chosen.settings.recycle_limit)
            cores = int(min(len(os.sched_getaffinity(0)), cgroups.cpu_quota()))
            self.engine.become_server(limits.message_bytes, limits.backlog_bytes, cores)
            linking.start(self.engine, 0, crowded=False)
            self._sockets = stack.pop_all()

    def open(self, server: _core.Endpoint) -> None:
        yama.admit_peers(self._terms.settings, local_peers=1)
        self._server = server
        self._thread = threads.Daemon("tensorwire-server", self._run)
        try:
            self._thread.start()
        except RuntimeError:
            raise no_thread(0) from None

    def close(self) -> None:
        self._stop.close()
        thread = self._thread
        # A finalizer that closes the server may run on that very thread.
        if thread is None or thread.withdraw():
            self._sockets.close()
        elif thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        with self._sockets:
            accept_until(self._stopped, self._listeners, self._acceptor)

    def _acceptor(self, loop: Loop) -> Acceptor:
        return Acceptor(loop, self._authenticator, self._serve)

    async def _serve(self, connection: Connection) -> None:
        is_unix = connection.socket.family == socket.AF_UNIX
        if not is_unix:
            tcp_only = self._terms.tcp_only
            connection.post(version=PROTOCOL_VERSION, unix=self._unix_name, tcp_only=tcp_only)
        hello = await self._hear(connection)
        is_own_user = is_unix and sockets.peer_process(connection.socket)[1] == os.geteuid()
        if not connection.secret and not is_own_user:
            connection.post(refused="without a secret it takes only its own user's processes")
        elif hello.get("version") != PROTOCOL_VERSION:
            connection.post(refused="it runs another version of tensorwire")
        elif hello.get("wants_secret") and is_unix:
            connection.post(secret=self._own_secret.decode())
        elif reason := self._reason_to_refuse():
            connection.post(refused=reason)
        else:
            return self._admit(connection, hello)
        await connection.flush()

    async def _hear(self, connection: Connection) -> Message:
        """Those that say nothing are bounded in time and number, the oldest making way."""
        self._unheard[connection] = None
        try:
            if len(self._unheard) > _MOST_UNHEARD:
                self._unheard.pop(oldest := next(iter(self._unheard)))
                oldest.hang_up()
            return await connection.receive(_HELLO_BYTES, Deadline(PATIENCE_S).end)
        finally:
            self._unheard.pop(connection, None)

    def _reason_to_refuse(self) -> str:
        linked, left_behind = self._server._occupancy()
        # One that has just closed may still have its link.
        if linked >= self._limits.clients and len(self._server._clients()) >= self._limits.clients:
            return f"it has as many clients as its max_clients allows, {self._limits.clients}"
        if left_behind > self._limits.backlog_bytes:
            return (
                f"clients that have gone left {size_text(left_behind)} of messages that it has not "
                "received, which is more than its max_backlog_bytes. See its discard_leftovers()"
            )
        if self._server.size > _LAST_RANK:
            return "it has used up its ranks"
        if linked >= self._room_for and not self._make_room(linked):
            return (
                f"it has no file descriptors left for more than {linked} clients. Raise its "
                f"limit of {descriptors.limit()}, as with `ulimit -n`"
            )
        return ""

    def _make_room(self, linked: int) -> bool:
        """For many at once, since counting the open descriptors takes as long as there are."""
        wanted = _CLIENTS_PER_RAISE * _DESCRIPTORS_PER_CLIENT + _SPARE_DESCRIPTORS + _MOST_UNHEARD
        with descriptors.room_for(wanted) as used:
            spare = descriptors.limit() - used - _SPARE_DESCRIPTORS
        self._room_for = linked + min(spare // _DESCRIPTORS_PER_CLIENT, _CLIENTS_PER_RAISE)
        return self._room_for > linked

    def _admit(self, connection: Connection, hello: Message) -> None:
        """It never waits, so nobody else gets the rank. If it raises, the next client does."""
        rank, sock = self._server.size, connection.socket
        welcome = {"rank": rank, "job": self.job, "max_message_bytes": self._limits.message_bytes}
        self._forget_the_gone()
        if sock.family != socket.AF_UNIX:
            self.guests[rank] = Guest("tcp", hello.get("is_local") is True)
            connection.post(**welcome)
            linking.attach_tcp(self.engine, rank, connection, self._terms.settings.host_timeout)
            return
        self.guests[rank] = Guest("shm", True)
        pid = terms.pid_if_in_reach(sock, hello, self._terms)
        with ExitStack() as unless_attached:
            fds = []
            try:
                for make in (_link_memory, _doorbell, _doorbell):
                    fds.append(make())
                    unless_attached.callback(os.close, fds[-1])
            except OSError:
                self._room_for = 0  # The program has taken them, so the next attempt counts anew.
                raise
            connection.post(**welcome, probe=terms.shown(self._probe, self._terms))
            socket.send_fds(sock, [b"\0"], fds, socket.MSG_NOSIGNAL)
            unless_attached.pop_all()
        memory, ours, theirs = fds
        self.engine.attach_shm(rank, sock.detach(), memory, theirs, pid, ours)

    def _forget_the_gone(self) -> None:
        if self._server.size % _FORGETTING_PERIOD == 0:
            known = self._server._waited()[0]
            for rank in self.guests.keys() - known.keys():
                del self.guests[rank]


def _link_memory() -> int:
    return _core.create_link_memory(terms.RING_BYTES, terms.CELLS)


def _doorbell() -> int:
    return os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
