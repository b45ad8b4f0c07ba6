"""The client's side: calling a server until it answers, and making the link."""

import errno
import os
import re
import socket
from array import array
from contextlib import ExitStack, closing
from typing import NamedTuple

from tensorwire import _core
from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._base.interrupts import begin_step
from tensorwire._bootstrap import linking, yama
from tensorwire._bootstrap.joining import PROTOCOL_VERSION
from tensorwire._bootstrap.net import descriptors, sockets
from tensorwire._bootstrap.net.connection import Connection, GarbledError, Message
from tensorwire._bootstrap.net.dial import dial
from tensorwire._bootstrap.net.handshake import Authenticator, DisagreementError, RefusedError
from tensorwire._bootstrap.net.loop import READ, DeadlineError, Loop, ready, sleep
from tensorwire._bootstrap.star import address, terms

_DESCRIPTORS = 16
_LEAST_SECONDS = 1.0  # So that a timeout of 0 means one attempt.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.25


class Admitted(NamedTuple):
    engine: _core.Engine
    rank: int
    job: str
    transport: str
    is_local: bool


class Caller:
    def __init__(self, host: str, port: int, chosen: terms.Terms) -> None:
        self.url = address.url_of(host, port)
        self._host, self._port, self._terms = host, port, chosen
        self._holdup = "it does not answer"

    def call(self, deadline: Deadline, given_up: socket.socket | None = None) -> Admitted:
        """It ends early once `given_up` is readable."""
        descriptors.require(_DESCRIPTORS, f"a client of {self.url}")
        yama.admit_peers(self._terms.settings, local_peers=1)
        self._loop = Loop()
        if given_up is not None:
            self._loop.spawn(_raise_when_readable(given_up))
        end = max(deadline.end, Deadline(_LEAST_SECONDS).end)
        try:
            return self._loop.run(self._keep_trying(deadline), end)
        except DeadlineError:
            raise self.timed_out(deadline) from None

    def timed_out(self, deadline: Deadline) -> errors.TimeoutError:
        return errors.TimeoutError(
            f"timed out after {deadline.seconds:g} s connecting to {self.url}: {self._holdup}"
        )

    async def _keep_trying(self, deadline: Deadline) -> Admitted:
        pause = _FIRST_PAUSE_S
        while True:
            try:
                return await self._try_each_secret()
            except (RefusedError, GarbledError) as error:
                raise errors.Error(f"cannot connect to {self.url}: {error}") from None
            except OSError as error:
                if sockets.out_of_descriptors(error):
                    needed = descriptors.in_use() + _DESCRIPTORS
                    raise descriptors.shortage(f"a client of {self.url}", needed) from None
                self._holdup = str(error.strerror or error)
            if deadline.has_passed():
                raise DeadlineError
            await sleep(min(pause, deadline.left() or pause))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    async def _try_each_secret(self) -> Admitted:
        *earlier, last = self._terms.secrets
        for secret in earlier:
            try:
                connection = await self._dial(secret)
            except DisagreementError:
                raise
            except RefusedError:
                continue
            return await self._ask(connection, secret)
        return await self._ask(await self._dial(last), last)

    async def _dial(self, secret: bytes) -> Connection:
        addresses = [(host, self._port) for host in sockets.resolve(self._host)]
        return await dial(self._loop, Authenticator(terms.LABEL, secret), addresses)

    async def _ask(self, remote: Connection, secret: bytes) -> Admitted:
        with ExitStack() as stack:
            stack.enter_context(closing(remote))
            self._holdup = "it does not admit us, and may be stopped or busy"
            name, tcp_only = await _directions(remote)
            local = await self._call_locally(name, secret)
            if local is None and not secret:
                raise RefusedError("it is not on this host, so a secret is needed at both ends")
            if local is None:
                return await self._link_by_tcp(remote, is_local=False)
            stack.enter_context(closing(local))
            if not tcp_only and not self._terms.tcp_only:
                remote.close()
                return await self._link_by_memory(local)
            if not secret:
                lent = str((await _answer(local, wants_secret=True)).get("secret")).encode()
                remote = stack.enter_context(closing(await self._dial(lent)))
                await _directions(remote)
            return await self._link_by_tcp(remote, is_local=True)

    async def _call_locally(self, name: str, secret: bytes) -> Connection | None:
        try:
            sock = await sockets.connect(name)
        except ConnectionRefusedError:
            if not secret and sockets.is_loopback(self._host):
                (await self._dial(secret)).close()  # It raises if the server has only just closed.
            return None
        authenticator = Authenticator(terms.LABEL, secret)
        if secret and not authenticator.trusts_user_of(sock):
            sock.close()
            return None
        return await authenticator.call(self._loop, sock)

    async def _link_by_tcp(self, connection: Connection, is_local: bool) -> Admitted:
        engine, rank, job = self._new_engine(await _answer(connection, is_local=is_local))
        linking.attach_tcp(engine, 0, connection, self._terms.settings.host_timeout)
        return Admitted(engine, rank, job, "tcp", is_local)

    async def _link_by_memory(self, connection: Connection) -> Admitted:
        probe, sock = linking.new_probe(), connection.socket
        welcome = await _answer(connection, probe=terms.shown(probe, self._terms))
        await ready(sock, READ)
        # Nothing frees a bare descriptor, so each enters and leaves `fds` in one step with the
        # call that gives or takes it. See `interrupts`.
        fds = array("i")
        closing_the_rest = map(os.close, fds)
        room = socket.CMSG_LEN(3 * fds.itemsize)
        try:
            byte, passed, _, _ = begin_step(sock.recvmsg, 1, room, socket.MSG_CMSG_CLOEXEC)
            if passed:
                fds.frombytes(passed[0][2])
            if len(fds) < 3:
                code = errno.EMFILE if byte else errno.ECONNRESET
                raise OSError(code, os.strerror(code))
            pid = terms.pid_if_in_reach(sock, welcome, self._terms)
            engine, rank, job = self._new_engine(welcome)
            memory, theirs, ours = fds
            detached = map(socket.SocketType.detach, [sock])  # `sock.detach` is Python code.
            attaching = map(engine.attach_shm, [0], detached, [memory], [theirs], [pid], [ours])
            del fds[:]
            [_] = attaching
        finally:
            [*_] = closing_the_rest
        return Admitted(engine, rank, job, "shm", True)

    def _new_engine(self, welcome: Message) -> tuple[_core.Engine, int, str]:
        match welcome:
            case {"rank": int(rank), "job": str(job), "max_message_bytes": int(most)} if (
                0 < rank < 2**31 - 1 and 0 <= most < 2**63
            ):
                chosen = self._terms.settings
                engine = _core.Engine(rank, 1, chosen.budget, chosen.recycle_limit)
                engine.become_client(most)
                return engine, rank, job
        raise GarbledError("received a malformed welcome")


async def _directions(connection: Connection) -> tuple[str, bool]:
    directions = await connection.receive()
    if directions.get("version") != PROTOCOL_VERSION:
        raise GarbledError("it runs another version of tensorwire")
    name = directions.get("unix")
    if not isinstance(name, str) or not re.fullmatch("tensorwire-[0-9a-f]{32}", name):
        raise GarbledError("received malformed directions")
    return name, directions.get("tcp_only") is True


async def _answer(connection: Connection, **hello: object) -> Message:
    connection.post(version=PROTOCOL_VERSION, **hello)
    answer = await connection.receive()
    if "refused" in answer:
        raise RefusedError(f"the server refused this client: {answer['refused']}")
    return answer


async def _raise_when_readable(sock: socket.socket) -> None:
    await ready(sock, READ)
    raise errors.ClosedError("the connecting was cancelled")
