"""A member's side of a join: find rank 0, then connect to the other members."""

import contextlib

from tensorwire._base.deadline import Deadline
from tensorwire._base.errors import Error, PeerLostError
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.net.connection import Connection, GarbledError, Message, encode
from tensorwire._bootstrap.net.handshake import (
    Acceptor,
    Authenticator,
    DisagreementError,
    RefusedError,
)
from tensorwire._bootstrap.net.loop import Task
from tensorwire._bootstrap.net.sockets import describe, out_of_descriptors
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


def _give_up(error: OSError) -> None:
    raise error


class Member(JoinRole):
    def __init__(self, config: JoinConfig, store: StoreWorker, interfaces: Interfaces) -> None:
        super().__init__(config, store, interfaces)
        self._secrets: list[bytes] = []
        self._planned = self._connected = False
        self._missing = ""
        self._problems: dict[int, str] = {}
        self._refusal_graces: dict[str, Deadline] = {}
        self._knocking = self._found_finished = False

    async def meet(self) -> None:
        plan = await self._wait_for_plan()
        self._planned = True
        leader = self.connections[0]
        self.acceptor = Acceptor(
            self.loop, Authenticator(self.address.id, *self._secrets), self._serve, _give_up
        )
        if self.config.rank < self.config.size - 1:  # Each calls those below it.
            self.listen_on_host(self.acceptor, tcp=bool(plan.get("tcp")))
            if plan["plan"]:
                own = network_address(leader)
                self.listen_on_network(self.acceptor, [own] if own else plan["plan"])
        leader.post(card=self.address.to_message())
        try:
            addresses = [*map(PeerAddress.from_message, (await self._expect("cards"))["cards"])]
            self.ids = [self.job, *(address.id for address in addresses)]
            self.loop.spawn(self._connect(addresses))
            go = await self._expect("go")
            self.pids, self.hosts = dict(enumerate(go["go"])), go["hosts"]
        except Error:  # Our TimeoutError is an OSError too.
            raise
        except OSError:
            raise PeerLostError("rank 0 was lost while joining", 0) from None

    def holdup(self) -> str:
        if self._planned:
            late = set(range(self.config.size)) - {self.config.rank} - self.connections.keys()
            if not late:
                return "other ranks have not connected to each other"
            reasons = [self._problems[rank] for rank in sorted(late) if rank in self._problems]
            return "; ".join([f"no connection with {name_ranks(late)}", *reasons[:3]])
        if self._missing:
            return f"missing {self._missing}" + (
                "" if self.connections else "; rank 0 came and left"
            )
        if self._found_finished and not self.store.trouble:
            return (
                "missing rank 0: its last join under this name is over. If that was this one, "
                f"another process came first and this is a duplicate rank {self.config.rank}"
            )
        reason = self.store.trouble or self._problems.get(0, "it has no entry in the store")
        return f"missing rank 0: {reason}"

    def abandon(self, error: BaseException) -> None:
        try:
            if self._planned and not self._connected:  # After that, the core may read what we send.
                self.connections[0].post(**failure_message(error, self.config.rank))
        finally:
            super().abandon(error)

    async def _expect(self, key: str) -> Message:
        message = await self.connections[0].receive()
        raise_if_failed(message)
        if key not in message:
            raise GarbledError("spoke out of turn")
        return message

    async def _wait_for_plan(self) -> Message:
        while True:
            await self._find_leader()
            self.introduce(self.connections[0])
            try:
                while "plan" not in (message := await self.connections[0].receive()):
                    raise_if_failed(message)
                    self._missing = str(message.get("missing"))
                return message
            except Error:
                raise
            except OSError:  # Rank 0 gave up or died. Another may take its place.
                self.connections.pop(0).close()

    async def _find_leader(self) -> None:
        """Reread the store while calling, since a stale address may lead somewhere silent."""
        backoff = Backoff()
        address: PeerAddress | None = None
        caller: Task | None = None
        while 0 not in self.connections:
            entry = await self.store.get(LEADER_KEY)
            found, self._found_finished = PeerAddress.from_entry(entry), entry == BLANK
            if 0 in self.connections:
                break
            if found and found != address:
                if caller:
                    caller.cancel()
                address, self._knocking = found, False
                caller = self.loop.spawn(self._call_leader(found))
            elif found and self._knocking:
                knock = {"id": found.id, "store": self.interfaces.store_addresses()}
                await self.store.set(KNOCK_KEY, encode(knock))
            if 0 not in self.connections:
                await self.changed.wait(backoff.seconds())

    async def _call_leader(self, address: PeerAddress) -> None:
        self.job, self.published = address.id, address.secret
        self._secrets = self.secrets_for(address)
        await self._keep_calling(0, address)
        self.changed.notify()

    async def _keep_calling(self, rank: int, address: PeerAddress) -> None:
        backoff = Backoff()
        places = ", ".join(map(describe, address.network)) or "this host"
        self._problems[rank] = f"rank {rank} does not answer at {places}"
        while True:
            try:
                self.connections[rank] = await self.call(address, self._secrets)
                return
            except OSError as error:
                if out_of_descriptors(error):
                    raise
                await self._note(rank, address, error)
            await backoff.pause()

    async def _note(self, rank: int, address: PeerAddress, error: OSError) -> None:
        self._problems[rank] = f"cannot reach rank {rank} ({error})"
        if isinstance(error, ElsewhereError):
            self._knocking = True
        refusal = f"cannot join {self.config.name!r}: rank {rank} refused us ({error})"
        if isinstance(error, DisagreementError):  # It knows too, and gives up.
            raise Error(refusal)
        if isinstance(error, RefusedError):
            grace = self._refusal_graces.setdefault(address.id, Deadline(REFUSAL_GRACE_S))
            if grace.has_passed():
                cause = "" if rank else self.config.secret.difference(address.secret)
                if not rank and address.secret:
                    await self._tell_leader_of_our_secret(address)
                raise Error(f"{refusal}: {cause}" if cause else refusal)

    async def _tell_leader_of_our_secret(self, leader: PeerAddress) -> None:
        """It admits whoever reads the store, so it can be told that it waits for us in vain."""
        with contextlib.suppress(OSError):
            connection = await self.call(leader, [leader.secret.encode()])
            with contextlib.closing(connection):
                self.introduce(
                    connection,
                    f"rank {self.config.rank} requires its TENSORWIRE_SECRET, which rank 0 lacks: "
                    "set the same one for every rank",
                )
                await connection.receive()

    async def _connect(self, addresses: list[PeerAddress]) -> None:
        for rank, address in enumerate(addresses[: self.config.rank - 1], start=1):
            self.loop.spawn(self._call_member(rank, address))
        while len(self.connections) < self.config.size - 1:
            await self.changed.wait()
        if self.acceptor:
            self.acceptor.close()
        self.check_needs()
        for connection in self.connections.values():
            await connection.flush()
        self._connected = True
        near = [rank for rank, one in self.connections.items() if network_address(one) is None]
        self.connections[0].post(connected=min([self.config.rank, *near]))

    async def _call_member(self, rank: int, address: PeerAddress) -> None:
        await self._keep_calling(rank, address)
        self.connections[rank].post(rank=self.config.rank)
        self.changed.notify()

    async def _serve(self, connection: Connection) -> None:
        rank = (await connection.receive()).get("rank")
        if isinstance(rank, int) and self.config.rank < rank < self.config.size:
            connection.kept = self.connections.setdefault(rank, connection) is connection
            self.changed.notify()
