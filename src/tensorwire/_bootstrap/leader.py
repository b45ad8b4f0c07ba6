"""Rank 0's side of a join.

    member -> leader   version, id, rank, size, tcp, encrypts, pid, handicap
    leader -> member   missing (any number of times), then plan
    member -> leader   card (its address)
    leader -> member   cards (all of them)
    member -> leader   connected, with the lowest rank on its host
    leader -> member   go, with every pid and host

Until the plan a rank may leave and be replaced. After it, either side may send `failed`.
"""

import contextlib
import os
from collections.abc import Sized

from tensorwire._base.deadline import Deadline
from tensorwire._base.errors import Error, PeerLostError
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.needs import TELLING_S
from tensorwire._bootstrap.net.connection import Connection, GarbledError, Message, decode, encode
from tensorwire._bootstrap.net.handshake import Acceptor, Authenticator, disagreement
from tensorwire._bootstrap.net.loop import Task, sleep
from tensorwire._bootstrap.net.sockets import describe
from tensorwire._bootstrap.peer_address import BLANK, KNOCK_KEY, LEADER_KEY, PeerAddress
from tensorwire._bootstrap.role import (
    JoinConfig,
    JoinRole,
    failure_message,
    name_ranks,
    raise_if_failed,
)
from tensorwire._bootstrap.station import ElsewhereError, network_address
from tensorwire._bootstrap.store_worker import REFUSAL_GRACE_S, Backoff, StoreWorker

_LINGER_S = 1.0  # How long a failed join stays to tell the ranks that are still on their way.
_BULLETIN_S = 0.05


class Leader(JoinRole):
    acceptor: Acceptor

    def __init__(self, config: JoinConfig, store: StoreWorker, interfaces: Interfaces) -> None:
        super().__init__(config, store, interfaces)
        self.job = self.address.id
        self.published = self.address.secret = config.secret.to_publish()
        authenticator = Authenticator(self.address.id, *self.secrets_for(self.address))
        self.acceptor = Acceptor(
            self.loop, authenticator, self._serve, self._starve, self._disagree
        )
        self._planned = False
        self._verdict = ""
        self._linger = _LINGER_S
        self._callers: set[str] = set()
        self._failure: Error | None = None
        self._wants_tcp: dict[int, bool] = {}  # For every rank that has called.
        self._addresses: dict[int, Message] = {}
        self._connected: dict[int, int] = {}  # The lowest rank on each one's host.
        self._challenges: dict[str, Task] = {}

    async def meet(self) -> None:
        await self._gather()
        self.check_needs()
        self._broadcast(
            plan=sorted(set(filter(None, map(network_address, self.connections.values())))),
            tcp=any(self._wants_tcp.values()),
        )
        await self._hear_from_all(self._addresses)
        cards = [self._addresses[rank] for rank in sorted(self._addresses)]
        self.ids = [self.job, *(card["id"] for card in cards)]
        self._broadcast(cards=cards)
        await self._hear_from_all(self._connected)
        for rank in range(1, self.config.size):
            lowest = self._connected[rank]
            self.hosts.append(rank if lowest == rank else self.hosts[lowest])
        self._broadcast(go=[self.pids[rank] for rank in range(self.config.size)], hosts=self.hosts)
        for connection in self.connections.values():
            await connection.flush()

    async def _hear_from_all(self, heard: Sized) -> None:
        while len(heard) < len(self.connections):
            if self._failure:
                raise self._failure
            await self.changed.wait()

    def holdup(self) -> str:
        if self._planned:
            late = self.connections.keys() - self._connected
            return self.store.trouble or f"{name_ranks(late)} did not connect to the others"
        notes = [self._verdict or f"missing {self._missing()}", self.store.trouble]
        if self.acceptor.refusals:
            notes.append("a caller with another TENSORWIRE_SECRET was turned away")
        if self.address.network:
            notes.append(f"rank 0 listened on {', '.join(map(describe, self.address.network))}")
        return "; ".join(filter(None, notes))

    def abandon(self, error: BaseException) -> None:
        try:
            if self._planned:
                # After "go", the core reads what we send.
                if len(self._connected) < len(self.connections):
                    self._broadcast(**failure_message(error, 0))
            elif isinstance(error, TimeoutError):  # The members have their own timeouts.
                self._broadcast(missing=self._missing())
            elif isinstance(error, Exception):
                self._broadcast(failed=f"rank 0 could not join: {str(error) or repr(error)}")
        finally:
            super().abandon(error)

    async def _gather(self) -> None:
        if self.handicap:
            self._fail_for_want(str(self.handicap))
        self.listen_on_host(self.acceptor, tcp=True)
        duties = self._advertise(), self._report_missing(), self._report_refusal()
        chores = list(map(self.loop.spawn, duties))
        while len(self.connections) < self.config.size - 1 and not self._verdict:
            await self.changed.wait()
        if self._verdict:
            leave = Deadline(self._linger)
            while len(self._callers) < self.config.size - 1 and (seconds := leave.left()):
                await self.changed.wait(seconds)
            raise Error(self._verdict)
        self._planned = True
        # Before anyone returns: a member's next join must not find this one still open.
        self.acceptor.close()
        for task in [*chores, *self._challenges.values()]:
            task.cancel()
        await self.store.set(LEADER_KEY, BLANK)

    def _missing(self) -> str:
        unseen = set(range(1, self.config.size)) - self._wants_tcp.keys()
        gone = self._wants_tcp.keys() - self.connections.keys()
        notes = [name_ranks(unseen)] if unseen else []
        return ", and ".join(notes + [f"{name_ranks(gone)} (came and left)"] * bool(gone))

    def _broadcast(self, **message: object) -> None:
        for connection in self.connections.values():
            connection.post(**message)

    async def _report_missing(self) -> None:
        """Keep the members able to say who is missing, should their time run out first."""
        while True:
            await self.changed.wait()
            reported = None
            while reported != set(self.connections):
                await sleep(_BULLETIN_S)
                reported = set(self.connections)
                self._broadcast(missing=self._missing())

    async def _report_refusal(self) -> None:
        """A stranger must not end the join. But it may be no stranger, so say why we wait on."""
        while not self.acceptor.refusals:
            await sleep(REFUSAL_GRACE_S / 3)
        await sleep(REFUSAL_GRACE_S)
        with contextlib.suppress(OSError):
            text = f"tensorwire: rank 0 is still joining {self.config.name!r}: {self.holdup()}\n"
            os.write(2, text.encode(errors="replace"))

    async def _advertise(self) -> None:
        """Keep our address in the store. Each key is set before it is read, so no `get` blocks."""
        backoff = Backoff()
        while True:
            entry = encode(self.address.to_message())
            published = await self.store.set(KNOCK_KEY, BLANK)
            published = published and await self.store.set(LEADER_KEY, entry)
            await sleep(0.005)
            await backoff.pause()
            while published and (found := await self.store.get(LEADER_KEY)) == entry:
                for host in self.store.take_disagreements():
                    self._disagree(host)
                if not self.address.network and self._answer_knock(await self.store.get(KNOCK_KEY)):
                    break
                await backoff.pause()
            else:
                rival = PeerAddress.from_entry(found) if published else None
                if rival and rival.id != self.address.id and rival.id not in self._challenges:
                    self._challenges[rival.id] = self.loop.spawn(self._challenge(rival))

    def _answer_knock(self, entry: bytes | None) -> bool:
        """Listen on the network, once a rank on another host has asked for that."""
        try:
            knock = decode(entry or BLANK)
        except GarbledError:
            return False
        if knock.get("id") != self.address.id or not isinstance(knock.get("store"), list):
            return False
        self.listen_on_network(self.acceptor, knock["store"])
        return True

    async def _challenge(self, rival: PeerAddress) -> None:
        """Ours was replaced. If the rival is alive and of this job, rank 0 is doubled."""
        try:
            with contextlib.closing(await self.call(rival, self.secrets_for(rival))) as connection:
                self.introduce(connection)
                if isinstance(verdict := (await connection.receive()).get("failed"), str):
                    self._callers.add(rival.id)
                    self._fail(verdict)
        except ElsewhereError:
            if not (self.address.network or self._verdict):  # It can then call us instead.
                self.listen_on_network(self.acceptor, [])
        except OSError:
            pass
        del self._challenges[rival.id]

    def _fail(self, verdict: str) -> None:
        self._verdict = self._verdict or verdict
        self._broadcast(failed=self._verdict)
        while self.connections:
            connection = self.connections.popitem()[1]
            connection.kept = False
            connection.hang_up()
        self.changed.notify()

    def _fail_for_want(self, shortage: str) -> None:
        self._linger = max(self._linger, TELLING_S)
        self._fail(f"cannot join {self.config.name!r}: {shortage}")

    def _starve(self, _: OSError) -> None:
        """Sending away those who are here frees the descriptors with which to tell the rest."""
        self._fail_for_want(str(self.config.needs.shortage()))

    def _disagree(self, host: str) -> None:
        """A holder of the secret was refused over encryption, so it could not give its rank."""
        self._callers.add(os.urandom(8).hex())
        self._fail_for_want(self._disagreement(f"a rank at {host}"))

    def _disagreement(self, who: str) -> str:
        return disagreement(who, "rank 0", other_encrypts=self.config.secret.encrypts)

    def _objection(self, hello: Message) -> str:
        config, rank, size = self.config, hello.get("rank"), hello.get("size")
        if hello.get("version") != config.version:
            return (
                f"rank {rank} speaks protocol version {hello.get('version')} and rank 0 speaks "
                f"version {config.version}: install the same tensorwire for every rank"
            )
        if size != config.size:
            return f"rank {rank} says the size is {size}, but rank 0 says {config.size}"
        if bool(hello.get("encrypts")) != config.secret.encrypts:  # It came by a Unix socket.
            return self._disagreement(f"rank {rank}")
        if bool(hello.get("elastic")) != config.elastic:
            return f"rank {rank} and rank 0 differ in elastic=: pass the same on every rank"
        if not isinstance(rank, int) or not 0 <= rank < config.size:
            raise GarbledError("received a malformed rank")
        if rank == 0 or rank in self.connections:
            return f"duplicate rank {rank}: two processes claim it"
        return ""

    async def _serve(self, connection: Connection) -> None:
        hello = await connection.receive()
        if self._planned:
            return
        self._callers.add(str(hello.get("id")))
        if hello.get("handicap"):
            self._fail_for_want(str(hello["handicap"]))
        if objection := self._verdict or self._objection(hello):
            self._fail(f"cannot join {self.config.name!r}: {objection}")
            connection.post(failed=self._verdict)
            return
        rank = hello["rank"]
        self.connections[rank], connection.kept = connection, True
        self._wants_tcp[rank] = bool(hello.get("tcp"))
        self.pids[rank] = pid if isinstance(pid := hello.get("pid"), int) else 0
        connection.post(missing=self._missing())
        self.changed.notify()
        try:
            await self._follow(rank, connection)
        except Error as error:
            self._failure = self._failure or error
        except OSError:
            if self._planned:
                lost = PeerLostError(f"rank {rank} was lost while joining", rank)
                self._failure = self._failure or lost
            else:
                self.connections.pop(rank, None)
                connection.kept = False
        self.changed.notify()

    async def _follow(self, rank: int, connection: Connection) -> None:
        message = await connection.receive()
        if not self._planned:
            raise GarbledError("spoke out of turn")
        raise_if_failed(message)
        self._addresses[rank] = PeerAddress.from_message(message.get("card")).to_message()
        self.changed.notify()
        raise_if_failed(message := await connection.receive())
        lowest = message.get("connected")
        if not isinstance(lowest, int) or not 0 <= lowest <= rank:
            raise GarbledError("received a malformed host")
        self._connected[rank] = lowest
