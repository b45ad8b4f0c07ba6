"""A newcomer's side: finding the job's doors, applying, and taking the members' calls."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

from tensorwire import _core
from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._base.settings import RankSettings
from tensorwire._bootstrap import linking, restarts
from tensorwire._bootstrap.elastic import entries
from tensorwire._bootstrap.elastic.admission import Admission
from tensorwire._bootstrap.joining import PROTOCOL_VERSION
from tensorwire._bootstrap.linking import Links
from tensorwire._bootstrap.needs import Needs
from tensorwire._bootstrap.net import descriptors, sockets
from tensorwire._bootstrap.net.connection import Connection, GarbledError, Message, encode
from tensorwire._bootstrap.net.handshake import (
    Acceptor,
    Authenticator,
    DisagreementError,
    RefusedError,
)
from tensorwire._bootstrap.net.loop import READ, Flag, Task, ready, sleep
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire._bootstrap.roster import Roster
from tensorwire._bootstrap.station import ElsewhereError, Station, network_address
from tensorwire._bootstrap.store_worker import REFUSAL_GRACE_S, Backoff, StoreWorker
from tensorwire._bootstrap.venue import Venue

_LOOK_AGAIN_S = 0.1
_REREAD_S = 2.0  # Once a door has the application.
_ASKING_S_PER_MEMBER = 0.005


class GaveUpError(Exception):
    """Nobody waits for the admission any more."""


class Admitted(NamedTuple):
    venue: Venue
    roster: Roster
    links: Links


class Applicant(Station):
    def __init__(
        self,
        venue: Venue,
        store: StoreWorker,
        settings: RankSettings,
        is_awaited: Callable[[], bool],
        is_closed: Callable[[], bool],
    ) -> None:
        super().__init__("this process", venue.interfaces, venue.transport)
        self._venue, self._settings = venue, settings
        self._is_awaited, self._is_closed = is_awaited, is_closed
        # With no secret of its own, nobody can call it until it has met a job.
        self._authenticator = Authenticator(self.address.id, venue.secret.value or os.urandom(32))
        self._published: set[str] = set()
        self._applications: dict[str, tuple[PeerAddress, Task]] = {}  # By the door's id.
        self._accepted: dict[str, Connection] = {}
        self._out_of_reach: set[str] = set()
        self._problem = "it has not looked for the job yet"
        self._admission: Admission | None = None
        self._changed = Flag()
        self._store = store

    def holdup(self) -> str:
        if self._admission:
            return "it was admitted, and the next regroup() returns once all members have called"
        if self._accepted:
            return "the job has its application, and has not called regroup() since"
        return self._store.trouble or self._problem

    def reconsider(self) -> None:
        """From any thread. If nobody waits, withdraw at once: the job would admit it in vain."""
        if not self._is_awaited() and not self._admission:
            for connection in [*self._accepted.values()]:
                connection.hang_up()

    def apply(self) -> Admitted:
        self._acceptor = Acceptor(self.loop, self._authenticator, self._serve)
        try:
            descriptors.require(Needs.most(len(entries.DOOR_KEYS)), self.who)
            self.listen_on_host(self._acceptor, tcp=True)
            return self.loop.run(self._be_admitted())
        except BaseException:
            if self._admission:
                self._admission.links.abandon()
            raise
        finally:
            self._acceptor.close()

    async def _be_admitted(self) -> Admitted:
        self.loop.spawn(self._search())  # Also once admitted, since the doors say who is lost.
        while not self._admission:
            if self._is_closed():
                raise errors.ClosedError("the communicator closed in regroup()")
            if not self._is_awaited():
                raise GaveUpError
            await self._changed.wait(_LOOK_AGAIN_S)
        await self._admission.complete(self._is_closed)
        roster, links = self._admission.roster, self._admission.links
        if not any(map(links.transport_of, roster.members[: roster.survivor_count])):
            # It must not go on as a job of its own, without the real one's state.
            raise errors.Error(
                f"cannot join {self._venue.name!r}: this process was admitted, but none of the "
                "job's members could link with it. They may have died, or be short of descriptors"
            )
        return Admitted(self._venue, roster, links)

    async def _search(self) -> None:
        backoff = Backoff()
        while True:
            listed = set()
            for key in entries.DOOR_KEYS:
                if door := PeerAddress.from_entry(await self._store.get(key)):
                    listed.add(door.id)
                    self._apply_at(door)
            if not listed:
                self._problem = "no elastic job of that name has an entry in the store"
            for gone in self._applications.keys() - listed - self._accepted.keys():
                self._applications.pop(gone)[1].cancel()
            if unreached := listed & self._out_of_reach:
                knock = {"ids": [*unreached], "store": self.interfaces.store_addresses()}
                await self._store.set(entries.KNOCK_KEY, encode(knock))
            is_settled = self._accepted and self._accepted.keys() >= listed
            await self._changed.wait(_REREAD_S if is_settled else backoff.seconds())

    def _apply_at(self, door: PeerAddress) -> None:
        known, task = self._applications.get(door.id, (None, None))
        if known == door or door.id in self._accepted:
            return
        if task:
            task.cancel()
        self._out_of_reach.discard(door.id)
        self._applications[door.id] = door, self.loop.spawn(self._keep_applying(door))

    async def _keep_applying(self, door: PeerAddress) -> None:
        backoff, grace = Backoff(), Deadline(REFUSAL_GRACE_S)
        refusal = f"cannot join {self._venue.name!r}: the job refused this process"
        while True:
            try:
                secrets = self._venue.secret.choices(door.secret)
                with contextlib.closing(await self.call(door, secrets)) as connection:
                    self._trust(door.secret, secrets)
                    await self._converse(door, connection, refusal)
            except OSError as error:
                if self._admission:
                    return
                if isinstance(error, DisagreementError):
                    raise errors.Error(f"{refusal} ({error})") from None
                if sockets.out_of_descriptors(error):
                    needed = descriptors.in_use() + Needs.most(len(entries.DOOR_KEYS))
                    raise descriptors.shortage(self.who, needed) from None
                if isinstance(error, RefusedError) and grace.has_passed():
                    cause = self._venue.secret.difference(door.secret)
                    raise errors.Error(f"{refusal} ({error}){': ' * bool(cause)}{cause}") from None
                if isinstance(error, ElsewhereError):
                    self._out_of_reach.add(door.id)
                self._problem = f"the job's members do not answer, so it may have ended ({error})"
            await backoff.pause()

    def _trust(self, published: str, secrets: list[bytes]) -> None:
        if published not in self._published:
            self._published.add(published)
            self._authenticator.also_accept(secrets)

    async def _converse(self, door: PeerAddress, connection: Connection, refusal: str) -> None:
        try:
            await self._keep_asking(door, connection, refusal)
        finally:
            self._accepted.pop(door.id, None)
            self._changed.notify()

    async def _keep_asking(self, door: PeerAddress, connection: Connection, refusal: str) -> None:
        while not self._admission and self._is_awaited():
            answer = await self._ask(connection)
            if "refused" in answer:
                raise errors.Error(f"{refusal}: {answer['refused']}")
            if isinstance(proven := answer.get("network"), list):
                if not self.address.network:
                    own = network_address(connection)
                    self.listen_on_network(self._acceptor, [own] if own else proven)
                continue
            self._accepted[door.id] = connection
            with contextlib.suppress(TimeoutError):  # Only a door's end makes it readable.
                await ready(connection.socket, READ, Deadline(entries.BEAT_S).end)
        while self._admission:
            self._accepted[door.id] = connection
            connection.post(admitted=True)
            answer, roster = await connection.receive(), self._admission.roster
            if answer.get("job") == roster.job and isinstance(answer.get("lost"), list):
                self._admission.note_lost(answer["lost"])
            await sleep(_ASKING_S_PER_MEMBER * len(roster.members))

    async def _ask(self, connection: Connection) -> Message:
        connection.post(
            version=PROTOCOL_VERSION,
            encrypts=self._venue.secret.encrypts,
            address=self.address.to_message(),
        )
        return await connection.receive()

    async def _serve(self, connection: Connection) -> None:
        hello = await connection.receive()
        if not self._admission:
            connection.post(wants_roster=True)
            welcome = await connection.receive()
            self._admission = self._admission or self._admitted_by(welcome, connection.secret)
            self._changed.notify()
        await self._admission.answer(connection, hello)

    def _admitted_by(self, welcome: Message, secret: bytes) -> Admission:
        roster, hosts = Roster.from_message(welcome.get("roster")), welcome.get("hosts")
        if self.address.id not in roster.ids or not isinstance(hosts, list):
            raise GarbledError("received another's admission")
        published = next((one for one in self._published if one.encode() == secret), "")
        self._venue = dataclasses.replace(self._venue, published=published)
        descriptors.require(Needs.most_for_newcomers(len(roster.members)), self.who)
        rank = roster.ids.index(self.address.id)
        member, chosen = roster.members[rank], self._settings
        if restarts.is_replacement():  # Any other newcomer's launcher is not the job's.
            restarts.note_membership()
        engine = _core.Engine(member, 0, chosen.budget, chosen.recycle_limit)
        engine.begin_after(roster.regroups)
        links = Links(engine, member, chosen, dict(zip(roster.members, hosts, strict=False)))
        links.hosts[member] = self._own_host(roster, rank, links)
        linking.start(engine, rank, crowded=False)
        return Admission(self, self._venue, links, roster, {*roster.members} - {member})

    def _own_host(self, roster: Roster, rank: int, links: Links) -> int:
        """That of the oldest rank whose Unix socket answers, or a new one."""
        doors = [entries.door_id(self._venue, one) for one in roster.ids[: roster.survivor_count]]
        ids = doors + roster.ids[roster.survivor_count :]
        for member, address_id in zip(roster.members[:rank], ids, strict=False):
            if sockets.has_listener(PeerAddress(address_id).unix_name):
                return links.host_of(member)
        return links.member
