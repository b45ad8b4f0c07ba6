"""Both sides of a connection prove a secret before either parses anything.

    caller -> gate   "twcall", the door's id, a nonce
    gate -> caller   "twgate", the door's id, a nonce
    caller -> gate   HMAC(secret, "twcall" + both greetings + the kind of socket)
    gate -> caller   HMAC(secret, "twgate" + the same), or zeros for a wrong proof

A door names what is behind a listener, so a proof is good for one listener of one join, and a
port that now belongs to somebody else is told apart from a wrong secret. This exchange never
changes: it is how ranks of different versions get far enough to say so.
"""

import hmac
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable

from tensorwire import _sha256
from tensorwire._net import descriptors, sockets
from tensorwire._net.line import GarbledError, Line
from tensorwire._net.loop import READ, Loop, Task, ready, sleep
from tensorwire._net.sockets import out_of_descriptors

_CALL, _GATE = b"twcall", b"twgate"
_NONCE_BYTES = 16
_REFUSAL = bytes(32)
PATIENCE_S = 10.0
_HANDSHAKE_S = 1.0  # With no descriptor left, a caller gets this long before it must make way.
_RETRY_S = 0.01


class RefusedError(ConnectionError):
    """The right listener answered, but the two sides do not hold the same secret."""


class Door:
    """Without a secret, a door on a Unix socket opens only to this user's processes."""

    def __init__(self, label: str, secret: bytes) -> None:
        self._id = _sha256.digest(label.encode())[:16]
        self._secret = secret

    async def call(self, loop: Loop, sock: socket.socket) -> Line:
        """Authenticate an outgoing connection, which is closed if that fails."""
        line = Line(loop, sock)
        try:
            self._check_user(sock)
            mine = _CALL + self._id + os.urandom(_NONCE_BYTES)
            line.write(mine)
            theirs = await line.read(len(mine))
            if not theirs.startswith(_GATE + self._id):
                raise GarbledError("another program or job answers there")
            line.write(self._proof(_CALL, mine + theirs, sock))
            proof = await line.read(len(_REFUSAL))
            if not hmac.compare_digest(proof, self._proof(_GATE, mine + theirs, sock)):
                raise RefusedError("it holds another secret; TENSORWIRE_SECRET must be the same")
        except BaseException:
            line.close()
            raise
        return line

    async def answer(self, line: Line) -> None:
        deadline = time.monotonic() + PATIENCE_S
        self._check_user(line.socket)
        mine = _GATE + self._id + os.urandom(_NONCE_BYTES)
        theirs = await line.read(len(_CALL), deadline)
        if theirs != _CALL:
            raise GarbledError("not a greeting")
        theirs += await line.read(len(mine) - len(_CALL), deadline)
        line.write(mine)
        proof = await line.read(len(_REFUSAL), deadline)
        if not hmac.compare_digest(proof, self._proof(_CALL, theirs + mine, line.socket)):
            line.write(_REFUSAL)
            raise RefusedError("wrong proof")
        line.write(self._proof(_GATE, theirs + mine, line.socket))

    def _proof(self, role: bytes, greetings: bytes, sock: socket.socket) -> bytes:
        kind = b"unix" if sock.family == socket.AF_UNIX else b"tcp"
        return _sha256.sign(self._secret, role + greetings + kind)

    def _check_user(self, sock: socket.socket) -> None:
        if self._secret or sock.family != socket.AF_UNIX:
            return
        if sockets.peer_process(sock)[1] != os.geteuid():
            raise RefusedError("it belongs to another user, and TENSORWIRE_SECRET is not set")


class Gate:
    """Accepts connections and hands the authenticated ones to `serve`.

    A line is closed when `serve` ends, unless it has been marked as `kept`. Strangers are
    bounded in number, the oldest making way, so they can neither stall nor crowd out a member.
    `starved` is called while there is no descriptor to accept with, and none is coming free.
    """

    def __init__(
        self,
        loop: Loop,
        door: Door,
        serve: Callable[[Line], Awaitable[None]],
        starved: Callable[[OSError], None] = lambda error: None,
    ) -> None:
        self._loop, self._door, self._serve, self._starved = loop, door, serve, starved
        self._listeners: dict[socket.socket, Task] = {}
        self._strangers: dict[Line, tuple[Task, float]] = {}
        self._stranger_limit = max(8, min(1024, descriptors.limit() // 4))
        self.refusals = 0

    def add(self, listener: socket.socket) -> None:
        self._listeners[listener] = self._loop.spawn(self._accept(listener))

    def close(self) -> None:
        """Stop listening and drop the strangers. Lines that are being served go on."""
        while self._listeners:
            listener, task = self._listeners.popitem()
            task.cancel()
            listener.close()
        self.drop_strangers()

    def drop_strangers(self) -> None:
        while self._strangers:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        line = next(iter(self._strangers))
        self._strangers.pop(line)[0].cancel()
        line.close()

    def _has_dawdler(self) -> bool:
        _, came = next(iter(self._strangers.values()), (None, math.inf))
        return time.monotonic() - came > _HANDSHAKE_S

    async def _accept(self, listener: socket.socket) -> None:
        failing_since = math.inf
        while True:
            await ready(listener, READ)
            try:
                line = Line(self._loop, sockets.accept(listener))
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:  # The caller stays in the queue, and would keep us spinning.
                failing_since = min(failing_since, time.monotonic())
                waited = time.monotonic() - failing_since
                if self._has_dawdler():
                    self._drop_oldest()
                    continue
                if waited > _HANDSHAKE_S and not self._strangers and out_of_descriptors(error):
                    self._starved(error)
                await sleep(min(_RETRY_S + waited / 8, 0.1))
                continue
            failing_since = math.inf
            self._strangers[line] = self._loop.spawn(self._admit(line)), time.monotonic()
            if len(self._strangers) > self._stranger_limit:
                self._drop_oldest()

    async def _admit(self, line: Line) -> None:
        try:
            await self._door.answer(line)
            del self._strangers[line]
            await self._serve(line)
        except OSError as error:
            self.refusals += isinstance(error, RefusedError)
        finally:
            self._strangers.pop(line, None)
            if not line.kept:
                line.close()
