"""Both sides of a connection prove a secret before either parses anything.

    caller -> acceptor   "twcall", the listener's id, a nonce
    acceptor -> caller   "twgate", the listener's id, a nonce
    caller -> acceptor   HMAC(secret, "twcall" + both greetings + the kind of socket)
    acceptor -> caller   HMAC(secret, "twgate" + the same), or zeros for a wrong proof

The id names what is behind a listener, so a proof is good for one listener of one join, and a
port that now belongs to somebody else is told apart from a wrong secret. This exchange never
changes: it is how ranks of different versions get far enough to say so.
"""

import hmac
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable

from tensorwire._base import sha256
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap.net import descriptors, sockets
from tensorwire._bootstrap.net.connection import Connection, GarbledError
from tensorwire._bootstrap.net.loop import READ, Loop, Task, ready, sleep
from tensorwire._bootstrap.net.sockets import out_of_descriptors

_CALL, _ANSWER = b"twcall", b"twgate"
_NONCE_BYTES = 16
_REFUSAL = bytes(32)
PATIENCE_S = 10.0
_HANDSHAKE_S = 1.0  # With no descriptor left, a caller gets this long before it must make way.
_RETRY_S = 0.01


class RefusedError(ConnectionError):
    """The right listener answered, but the two sides do not hold the same secret."""


class Authenticator:
    """Without a secret, on a Unix socket, it admits only this user's processes.

    It calls with `secret`. A caller may prove that or one of the `others`.
    """

    def __init__(self, label: str, secret: bytes, *others: bytes) -> None:
        self._id = sha256.digest(label.encode())[:16]
        self._secret = secret
        self._others = [Authenticator(label, other) for other in others]

    async def call(self, loop: Loop, sock: socket.socket) -> Connection:
        """Authenticate an outgoing connection, which is closed if that fails."""
        connection = Connection(loop, sock)
        try:
            self._check_user(sock)
            mine = _CALL + self._id + os.urandom(_NONCE_BYTES)
            connection.write(mine)
            theirs = await connection.read(len(mine))
            if not theirs.startswith(_ANSWER + self._id):
                raise GarbledError("another program or job answers there")
            connection.write(self._proof(_CALL, mine + theirs, sock))
            proof = await connection.read(len(_REFUSAL))
            if not hmac.compare_digest(proof, self._proof(_ANSWER, mine + theirs, sock)):
                raise RefusedError("it holds another secret; TENSORWIRE_SECRET must be the same")
        except BaseException:
            connection.close()
            raise
        return connection

    async def answer(self, connection: Connection) -> None:
        deadline = Deadline(PATIENCE_S).end
        self._check_user(connection.socket)
        mine = _ANSWER + self._id + os.urandom(_NONCE_BYTES)
        theirs = await connection.read(len(_CALL), deadline)
        if theirs != _CALL:
            raise GarbledError("not a greeting")
        theirs += await connection.read(len(mine) - len(_CALL), deadline)
        connection.write(mine)
        proof = await connection.read(len(_REFUSAL), deadline)
        for holder in (self, *self._others):
            if hmac.compare_digest(proof, holder._proof(_CALL, theirs + mine, connection.socket)):
                connection.write(holder._proof(_ANSWER, theirs + mine, connection.socket))
                connection.secret = holder._secret
                return
        connection.write(_REFUSAL)
        raise RefusedError("wrong proof")

    def _proof(self, role: bytes, greetings: bytes, sock: socket.socket) -> bytes:
        kind = b"unix" if sock.family == socket.AF_UNIX else b"tcp"
        return sha256.sign(self._secret, role + greetings + kind)

    def _check_user(self, sock: socket.socket) -> None:
        if self._secret or sock.family != socket.AF_UNIX:
            return
        if sockets.peer_process(sock)[1] != os.geteuid():
            raise RefusedError("it belongs to another user, and TENSORWIRE_SECRET is not set")


class Acceptor:
    """Accepts connections and hands the authenticated ones to `serve`.

    A connection is closed when `serve` ends, unless it has been marked as `kept`. Strangers are
    bounded in number, the oldest making way, so they can neither stall nor crowd out a member.
    `starved` is called while there is no descriptor to accept with, and none is coming free.
    """

    def __init__(
        self,
        loop: Loop,
        authenticator: Authenticator,
        serve: Callable[[Connection], Awaitable[None]],
        starved: Callable[[OSError], None] = lambda error: None,
    ) -> None:
        self._loop, self._authenticator = loop, authenticator
        self._serve, self._starved = serve, starved
        self._listeners: dict[socket.socket, Task] = {}
        self._strangers: dict[Connection, tuple[Task, Deadline]] = {}
        self._stranger_limit = max(8, min(1024, descriptors.limit() // 4))
        self.refusals = 0

    def add(self, listener: socket.socket) -> None:
        self._listeners[listener] = self._loop.spawn(self._accept(listener))

    def close(self) -> None:
        """Stop listening and drop the strangers. Connections that are being served go on."""
        while self._listeners:
            listener, task = self._listeners.popitem()
            task.cancel()
            listener.close()
        self.drop_strangers()

    def drop_strangers(self) -> None:
        while self._strangers:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        connection = next(iter(self._strangers))
        self._strangers.pop(connection)[0].cancel()
        connection.close()

    async def _accept(self, listener: socket.socket) -> None:
        failing_since = math.inf
        while True:
            await ready(listener, READ)
            try:
                connection = Connection(self._loop, sockets.accept(listener))
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:  # The caller stays in the queue, and would keep us spinning.
                failing_since = min(failing_since, time.monotonic())
                waited = time.monotonic() - failing_since
                if any(grace.has_passed() for _, grace in self._strangers.values()):
                    self._drop_oldest()
                    continue
                if waited > _HANDSHAKE_S and not self._strangers and out_of_descriptors(error):
                    self._starved(error)
                await sleep(min(_RETRY_S + waited / 8, 0.1))
                continue
            failing_since = math.inf
            admitting = self._loop.spawn(self._admit(connection))
            self._strangers[connection] = admitting, Deadline(_HANDSHAKE_S)
            if len(self._strangers) > self._stranger_limit:
                self._drop_oldest()

    async def _admit(self, connection: Connection) -> None:
        try:
            await self._authenticator.answer(connection)
            del self._strangers[connection]
            await self._serve(connection)
        except OSError as error:
            self.refusals += isinstance(error, RefusedError)
        finally:
            self._strangers.pop(connection, None)
            if not connection.kept:
                connection.close()
