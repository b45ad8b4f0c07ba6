"""JSON messages over a socket. Nothing is read past a message, so the socket can be handed on."""

import contextlib
import json
import math
import socket
from typing import Any

from tensorwire import _core
from tensorwire._bootstrap.net.loop import READ, WRITE, Loop, Task, ready

MESSAGE_LIMIT = 16 << 20

Message = dict[str, Any]


class GarbledError(ConnectionError):
    """The other side does not speak our protocol."""


def decode(data: bytes) -> Message:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise GarbledError("received a malformed message")
    return message


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


class Connection:
    """Posting never waits or fails: a broken connection shows when it is next read."""

    def __init__(self, loop: Loop, sock: socket.socket) -> None:
        self.socket = sock
        self.kept = False
        """Set by whoever takes the connection over from the acceptor that accepted it."""
        self.secret = b""
        """The one that the caller proved, once an acceptor has admitted it."""
        self._loop = loop
        self._tls: _core.TlsSession | None = None
        self._outbox = bytearray()  # As it goes on the wire.
        self._flusher: Task | None = None

    async def read(self, count: int, deadline: float = math.inf) -> bytes:
        data = bytearray()
        while (missing := count - len(data)) > 0:
            if self._tls is None:
                data += await self._read_some(missing, deadline)
                continue
            sealed = b""
            while not (piece := self._tls.open(sealed, missing)):
                sealed = await self._read_some(self._tls.wanted(), deadline)
            data += piece
        return bytes(data)

    async def finish_tls(
        self, session: _core.TlsSession, received: bytes, deadline: float = math.inf
    ) -> None:
        """Go on with a handshake of which `received` was read. All that follows is encrypted."""
        while not session.shake_hands(received):
            self._send(session.take_output())
            received = await self._read_some(session.wanted(), deadline)
        self._send(session.take_output())
        self._tls = session

    async def receive(self, limit: int = MESSAGE_LIMIT, deadline: float = math.inf) -> Message:
        length = int.from_bytes(await self.read(4, deadline))
        if length > limit:
            raise GarbledError("received an overlong message")
        return decode(await self.read(length, deadline))

    def write(self, data: bytes) -> None:
        if self._tls is not None:
            self._tls.seal(data)
            data = self._tls.take_output()
        self._send(data)

    def post(self, **message: Any) -> None:
        data = encode(message)
        self.write(len(data).to_bytes(4) + data)

    async def flush(self) -> None:
        while self._outbox:
            await ready(self.socket, WRITE)
            self._push()

    def hang_up(self) -> None:
        """End the task that reads it, without waiting for the other side to close it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._flusher:
            self._flusher.cancel()
        self._outbox.clear()
        self.socket.close()

    def detach(self) -> tuple[int, bytes, _core.TlsSession | None]:
        """Give up the descriptor, the bytes that have still to go out, and the session."""
        unsent, session, self._tls = bytes(self._outbox), self._tls, None
        descriptor = self.socket.detach()
        self.close()
        return descriptor, unsent, session

    async def _read_some(self, most: int, deadline: float) -> bytes:
        while True:
            try:
                piece = self.socket.recv(min(most, 1 << 16))
            except BlockingIOError:
                await ready(self.socket, READ, deadline)
                continue
            if not piece:
                raise ConnectionResetError("the connection was closed")
            return piece

    def _send(self, data: bytes) -> None:
        if not data:
            return
        idle = not self._outbox
        self._outbox += data
        self._push()
        if idle and self._outbox:
            self._flusher = self._loop.spawn(self.flush())

    def _push(self) -> None:
        try:
            del self._outbox[: self.socket.send(self._outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()
