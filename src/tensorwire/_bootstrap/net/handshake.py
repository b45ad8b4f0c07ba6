"""Both sides of a connection prove a secret before either parses anything.

    caller -> acceptor   "twcall", the listener's id, a nonce
    acceptor -> caller   "twgate", the listener's id, a nonce
    caller -> acceptor   HMAC(secret, "twcall" + both greetings + the kind of socket)
    acceptor -> caller   HMAC(secret, "twgate" + the same), or zeros for a wrong proof

The id names what is behind a listener, so a proof is good for one listener of one join, and a
port that now belongs to somebody else is told apart from a wrong secret. This exchange never
changes: it is how ranks of different versions get far enough to say so.

With encryption, TCP has a TLS handshake instead, whose key and its identity come from the secret
and the id. An acceptor that will not go on answers the ClientHello with a notice:

    acceptor -> caller   "twnot", the listener's id, and then zeros for an unknown identity, or
                         HMAC(secret, "twnot" + the ClientHello) if it does not encrypt

One that encrypts lets a plain caller prove the secret, and then signs "twnot" in place of "twgate".
So each side learns of a disagreement, and only from a holder of the secret.
"""

import hmac
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence

from tensorwire._base import settings, sha256, threads
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap.net import descriptors, sockets, tls
from tensorwire._bootstrap.net.connection import Connection, GarbledError
from tensorwire._bootstrap.net.loop import READ, Loop, Task, ready, sleep
from tensorwire._bootstrap.net.sockets import out_of_descriptors

_CALL, _ANSWER = b"twcall", b"twgate"
_NOTICE = b"twnot"  # As long as the header of a TLS record.
_TLS_HANDSHAKE, _TLS_CLIENT_HELLO, _TLS_RECORD_LIMIT = b"\x16\x03", 1, 1 << 14
_NONCE_BYTES = 16
_REFUSAL = bytes(32)
PATIENCE_S = 10.0
_HANDSHAKE_S = 1.0  # With no descriptor left, a caller gets this long before it must make way.
_RETRY_S = 0.01
_ANOTHER_JOB = "another program or job answers there"
_ANOTHER_SECRET = "it holds another secret; TENSORWIRE_SECRET must be the same"


class RefusedError(ConnectionError):
    """The right listener answered, but the two sides do not hold the same secret."""


class DisagreementError(RefusedError):
    """Both sides hold the secret, but only one of them encrypts."""

    @classmethod
    def seen_by(cls, *, encrypting: bool) -> "DisagreementError":
        return cls(disagreement("it", "this process", other_encrypts=encrypting))


def disagreement(one: str, other: str, *, other_encrypts: bool) -> str:
    ones, others = ("off", "on") if other_encrypts else ("on", "off")
    return f"{one} has TENSORWIRE_ENCRYPT {ones}, and {other} has it {others}: set both alike"


class Authenticator:
    """Without a secret or with encryption, on a Unix socket, it admits only this user's processes.

    It calls with `secret`. A caller may prove that or one of the `others`. It encrypts TCP if
    `TENSORWIRE_ENCRYPT` is on when it is made, even with no secret: see `tls.check_possible`.
    """

    def __init__(self, label: str, secret: bytes, *others: bytes) -> None:
        self._label, self._id = label, sha256.digest(label.encode())[:16]
        self._secret = secret
        self._key = tls.Key(self._id, secret)
        self._encrypts = settings.ENCRYPT.read()
        self._others = [Authenticator(label, other) for other in others]

    def also_accept(self, secrets: Sequence[bytes]) -> None:
        self._others += [Authenticator(self._label, secret) for secret in secrets]

    async def call(self, loop: Loop, sock: socket.socket) -> Connection:
        """Authenticate an outgoing connection, which is closed if that fails."""
        connection = Connection(loop, sock)
        try:
            self._check_user(sock)
            await (self._call_tls if self._encrypts_on(sock) else self._call_plain)(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    async def answer(self, connection: Connection) -> None:
        deadline = Deadline(PATIENCE_S).end
        self._check_user(connection.socket)
        start = await connection.read(len(_CALL), deadline)
        if start == _CALL:
            await self._answer_plain(connection, deadline)
        elif connection.socket.family != socket.AF_UNIX and (size := _client_hello_size(start)):
            hello = start + await connection.read(size - len(start), deadline)
            await self._answer_tls(connection, hello, deadline)
        else:
            raise GarbledError("not a greeting")

    async def _call_plain(self, connection: Connection) -> None:
        sock = connection.socket
        mine = _CALL + self._id + os.urandom(_NONCE_BYTES)
        connection.write(mine)
        theirs = await connection.read(len(mine))
        if not theirs.startswith(_ANSWER + self._id):
            raise GarbledError(_ANOTHER_JOB)
        connection.write(self._proof(_CALL, mine + theirs, sock))
        proof = await connection.read(len(_REFUSAL))
        if hmac.compare_digest(proof, self._proof(_NOTICE, mine + theirs, sock)):
            raise DisagreementError.seen_by(encrypting=False)
        if not hmac.compare_digest(proof, self._proof(_ANSWER, mine + theirs, sock)):
            raise RefusedError(_ANOTHER_SECRET)

    async def _answer_plain(self, connection: Connection, deadline: float) -> None:
        sock = connection.socket
        mine = _ANSWER + self._id + os.urandom(_NONCE_BYTES)
        theirs = _CALL + await connection.read(len(mine) - len(_CALL), deadline)
        connection.write(mine)
        proof = await connection.read(len(_REFUSAL), deadline)
        for holder in (self, *self._others):
            if not hmac.compare_digest(proof, holder._proof(_CALL, theirs + mine, sock)):
                continue
            if self._encrypts_on(sock):
                connection.write(holder._proof(_NOTICE, theirs + mine, sock))
                raise DisagreementError.seen_by(encrypting=True)
            connection.write(holder._proof(_ANSWER, theirs + mine, sock))
            connection.secret = holder._secret
            return
        connection.write(_REFUSAL)
        raise RefusedError("wrong proof")

    async def _call_tls(self, connection: Connection) -> None:
        session = self._key.new_session(calls=True)
        session.shake_hands(b"")
        connection.write(hello := session.take_output())
        start = await connection.read(len(_NOTICE))
        if start.startswith(_TLS_HANDSHAKE):
            return await connection.finish_tls(session, start)
        if start != _NOTICE or await connection.read(len(self._id)) != self._id:
            raise GarbledError(_ANOTHER_JOB)
        proof = await connection.read(len(_REFUSAL))
        if hmac.compare_digest(proof, self._proof(_NOTICE, hello, connection.socket)):
            raise DisagreementError.seen_by(encrypting=True)
        raise RefusedError(_ANOTHER_SECRET)

    async def _answer_tls(self, connection: Connection, hello: bytes, deadline: float) -> None:
        for holder in (self, *self._others):
            # This only chooses the key, and keeps strangers from OpenSSL. TLS checks the proof.
            if holder._key.identity not in hello:
                continue
            if not self._encrypts:
                proof = holder._proof(_NOTICE, hello, connection.socket)
                connection.write(_NOTICE + self._id + proof)
                raise DisagreementError.seen_by(encrypting=False)
            await connection.finish_tls(holder._key.new_session(calls=False), hello, deadline)
            connection.secret = holder._secret
            return
        connection.write(_NOTICE + self._id + _REFUSAL)
        raise RefusedError("wrong key") if self._id in hello else GarbledError("not our caller")

    def _encrypts_on(self, sock: socket.socket) -> bool:
        return self._encrypts and sock.family != socket.AF_UNIX

    def _proof(self, role: bytes, greetings: bytes, sock: socket.socket) -> bytes:
        kind = b"unix" if sock.family == socket.AF_UNIX else b"tcp"
        return sha256.sign(self._secret, role + greetings + kind)

    def trusts_user_of(self, sock: socket.socket) -> bool:
        """A Unix socket is not encrypted, and another user's could be a relay to another host."""
        if sock.family != socket.AF_UNIX or (self._secret and not self._encrypts):
            return True
        return sockets.peer_process(sock)[1] == os.geteuid()

    def _check_user(self, sock: socket.socket) -> None:
        if self.trusts_user_of(sock):
            return
        if self._secret:
            raise RefusedError(
                "it belongs to another user, and TENSORWIRE_ENCRYPT is on: ranks of several users "
                "on one host then need TENSORWIRE_TRANSPORT=tcp"
            )
        raise RefusedError("it belongs to another user, and TENSORWIRE_SECRET is not set")


def _client_hello_size(start: bytes) -> int:
    """That of the whole TLS record which starts so, or 0 if it holds no ClientHello."""
    size = int.from_bytes(start[3:5])
    is_hello = start.startswith(_TLS_HANDSHAKE) and start[5] == _TLS_CLIENT_HELLO
    return 5 + size if is_hello and 0 < size <= _TLS_RECORD_LIMIT else 0


class Acceptor:
    """Accepts connections and hands the authenticated ones to `serve`.

    A connection is closed when `serve` ends, unless it has been marked as `kept`. Strangers are
    bounded in number, the oldest making way, so they can neither stall nor crowd out a member.
    `starved` is called while there is no descriptor to accept with, and none is coming free.
    `disagreed` gets the address of each caller that was refused over encryption alone.
    """

    def __init__(
        self,
        loop: Loop,
        authenticator: Authenticator,
        serve: Callable[[Connection], Awaitable[None]],
        starved: Callable[[OSError], None] = lambda error: None,
        disagreed: Callable[[str], None] = lambda host: None,
    ) -> None:
        self._loop, self._authenticator = loop, authenticator
        self._serve, self._starved, self._disagreed = serve, starved, disagreed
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
        except DisagreementError:
            self._disagreed(sockets.peer_host(connection.socket))
        except OSError as error:
            self.refusals += isinstance(error, RefusedError)
        finally:
            self._strangers.pop(connection, None)
            if not connection.kept:
                connection.close()


def accept_until(
    stopped: socket.socket, listeners: Sequence[socket.socket], make: Callable[[Loop], Acceptor]
) -> None:
    """Run an acceptor on this thread until `stopped` is readable.

    A shortage drops the connections, and the callers then make new ones.
    """

    def run() -> None:
        loop = Loop()
        acceptor = make(loop)
        for listener in listeners:
            acceptor.add(listener)
        try:
            loop.run(ready(stopped, READ))
        finally:
            acceptor.drop_strangers()

    threads.despite_shortage(run)
