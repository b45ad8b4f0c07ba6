"""Our own store protocol: a server thread, and a client that can become the server.

After the handshake a request is `{"key": k}` or `{"key": k, "value": base64}`, and the reply is
`{"value": base64 or null, "last": bool}`. After a last reply the client must connect again.
"""

import base64
import contextlib
import errno
import os
import socket
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable

from tensorwire._base import locks, settings, threads
from tensorwire._base.deadline import Deadline
from tensorwire._base.errors import Error
from tensorwire._bootstrap.net import descriptors, sockets
from tensorwire._bootstrap.net.connection import Connection, GarbledError, Message
from tensorwire._bootstrap.net.dial import dial
from tensorwire._bootstrap.net.handshake import (
    Acceptor,
    Authenticator,
    DisagreementError,
    RefusedError,
    accept_until,
)
from tensorwire._bootstrap.net.loop import DeadlineError, Loop
from tensorwire._bootstrap.net.sockets import Address
from tensorwire.stores._base import DeniedError, Store, UnavailableError

ENTRY_LIMIT = 8 << 20
_KEY_LIMIT = 1 << 16
_PATIENCE_S = 5.0


def _value_of(message: Message) -> bytes | None:
    if message.get("value") is None:
        return None
    try:
        return base64.b64decode(message["value"], validate=True)
    except (TypeError, ValueError):
        raise GarbledError("received a malformed value") from None


def _text_of(value: bytes | None) -> str | None:
    return None if value is None else base64.b64encode(value).decode()


class _Server:
    def __init__(
        self,
        listeners: list[socket.socket],
        authenticator: Authenticator,
        disagreed: Callable[[str], None],
    ) -> None:
        self._values: dict[str, bytes] = {}
        self._listeners, self._authenticator, self._disagreed = listeners, authenticator, disagreed
        with contextlib.ExitStack() as unless_started:
            for listener in listeners:
                unless_started.enter_context(listener)
            self._stop, self._stopped = map(unless_started.enter_context, sockets.pair())
            self._thread = threads.Daemon("tensorwire-store", self._run)
            try:
                self._thread.start()
            except RuntimeError as error:
                raise Error(f"cannot start a thread to serve the store ({error})") from None
            unless_started.pop_all()

    def exchange(self, key: str, value: bytes | None) -> bytes | None:
        if value is None:
            return self._values.get(key)
        self._values[key] = value
        return None

    def close(self) -> None:
        self._stop.close()
        self._thread.join()

    def _run(self) -> None:
        with self._stopped:
            try:
                accept_until(self._stopped, self._listeners, self._acceptor)
            finally:
                for listener in self._listeners:
                    listener.close()

    def _acceptor(self, loop: Loop) -> Acceptor:
        return Acceptor(loop, self._authenticator, self._serve, disagreed=self._disagreed)

    async def _serve(self, connection: Connection) -> None:
        while isinstance((request := await connection.receive()).get("key"), str):
            # Descriptors are numbered from the lowest free one. Idle clients get only the lower
            # half, or they could take all that a join in this process is waiting for.
            last = connection.socket.fileno() >= descriptors.limit() // 2
            connection.post(
                value=_text_of(self.exchange(request["key"], _value_of(request))), last=last
            )
            await connection.flush()
            if last:
                return


class ServedStore(Store):
    """A store that one of its users serves.

    With `may_serve`, this one does so whenever nobody else does, so communicators that share an
    address can come and go in any order.
    """

    def __init__(self, title: str, *, may_serve: bool, timeout: float | None = 0) -> None:
        self._title, self._may_serve, self._timeout = title, may_serve, timeout
        self._secret = settings.SECRET.read()
        self._authenticator = Authenticator("store", self._secret)
        self._disagreements: deque[str] = deque(maxlen=1024)
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = locks.new_lock()
        self._loop = Loop()
        self._server: _Server | None = None
        self._connection: Connection | None = None

    @abstractmethod
    def _addresses(self) -> list[Address]: ...

    @abstractmethod
    def _listen(self) -> list[socket.socket]: ...

    def _set(self, key: str, value: bytes) -> None:
        if len(value) > ENTRY_LIMIT:
            raise ValueError(f"{self._title} takes values of up to {ENTRY_LIMIT} bytes")
        self._exchange(key, value)

    def _get(self, key: str) -> bytes | None:
        return self._exchange(key, None)

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            with self._lock:
                self._hang_up()
                if self._server:
                    self._server.close()
                    self._server = None

    def serve_when_vacant(self) -> None:
        """From now on, if its address is one of this host's."""
        self._may_serve = self._is_here()

    def _is_here(self) -> bool:
        return True

    def take_disagreements(self) -> list[str]:
        """The addresses of the callers that our server has refused over encryption alone."""
        taken = []
        with contextlib.suppress(IndexError):  # The server's thread adds to them meanwhile.
            while True:
                taken.append(self._disagreements.popleft())
        return taken

    def _serve(self) -> bool:
        """Become the server, unless the address is taken."""
        try:
            self._server = _Server(self._listen(), self._authenticator, self._disagreements.append)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            if sockets.out_of_descriptors(error):
                raise
            raise Error(f"cannot serve {self._title}: {error.strerror}") from None
        return True

    def _exchange(self, key: str, value: bytes | None) -> bytes | None:
        if len(key) > _KEY_LIMIT:
            raise ValueError(f"{self._title} takes keys of up to {_KEY_LIMIT} characters")
        if self._pid != os.getpid():  # A forked child has lost the sockets and the thread.
            self._reset()
        deadline = Deadline(self._timeout)
        while True:
            try:
                with self._lock:
                    return self._try_exchange(key, value)
            except UnavailableError as error:
                if isinstance(error, DeniedError) or deadline.has_passed():
                    raise
            time.sleep(0.02)

    def _try_exchange(self, key: str, value: bytes | None) -> bytes | None:
        if self._closed:
            raise Error(f"{self._title} is closed")
        taken = self._may_serve and not (self._server or self._connection or self._serve())
        if self._server:
            return self._server.exchange(key, value)
        try:
            return self._loop.run(self._ask(key, value), Deadline(_PATIENCE_S).end)
        except (OSError, DeadlineError) as error:
            if sockets.out_of_descriptors(error):
                raise
            reason = str(error) or "no answer"
            if isinstance(error, DisagreementError):  # Final, since a join that serves it gives up.
                raise Error(f"{self._title} refused us ({reason})") from None
            if isinstance(error, RefusedError):
                raise DeniedError(f"{self._title} refused us ({reason})") from None
            if taken:
                raise DeniedError(
                    f"cannot serve {self._title}: the address is already in use ({reason})"
                ) from None
            raise UnavailableError(f"{self._title} does not answer ({reason})") from None

    async def _ask(self, key: str, value: bytes | None) -> bytes | None:
        try:
            self._connection = self._connection or await dial(
                self._loop, self._authenticator, self._addresses()
            )
            self._connection.post(key=key, value=_text_of(value))
            reply = await self._connection.receive()
            if reply.get("last"):
                self._hang_up()
            return _value_of(reply)
        except BaseException:
            self._hang_up()  # Its late reply would answer the next request.
            raise

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class LocalStore(ServedStore):
    """The store of a job on one host. It has no port and no file, only an abstract Unix name."""

    def __init__(self, name: str, *, may_serve: bool) -> None:
        super().__init__("the job's store", may_serve=may_serve)
        self._name = name

    def _addresses(self) -> list[Address]:
        return [self._name]

    def _listen(self) -> list[socket.socket]:
        return [sockets.listen(self._name)]
