"""A member's thread that takes newcomers' applications, and keeps its address in the store."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import ExitStack

from tensorwire._base import errors, locks, threads
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap.elastic import admission, entries
from tensorwire._bootstrap.joining import PROTOCOL_VERSION
from tensorwire._bootstrap.linking import Links
from tensorwire._bootstrap.needs import Needs, no_thread
from tensorwire._bootstrap.net import descriptors, sockets
from tensorwire._bootstrap.net.connection import Connection, Message, decode, encode
from tensorwire._bootstrap.net.handshake import Acceptor, Authenticator, disagreement
from tensorwire._bootstrap.net.loop import READ, Loop, ready, sleep
from tensorwire._bootstrap.peer_address import BLANK, PeerAddress
from tensorwire._bootstrap.roster import Roster
from tensorwire._bootstrap.station import Station, network_address
from tensorwire._bootstrap.store_worker import StoreWorker
from tensorwire._bootstrap.venue import Venue
from tensorwire.stores._wrappers import served_store_under

_LISTED_PAUSE_S, _UNLISTED_PAUSE_S = 0.2, 1.0
# A newcomer that is stopped, or whose host is gone, would hold up the job that admitted it.
_SILENCE_S = 5 * entries.BEAT_S
_APPLICATION_BYTES = 1 << 14


class Door(Station):
    def __init__(self, venue: Venue, links: Links, roster: Roster) -> None:
        rank = roster.members.index(links.member)
        super().__init__(f"rank {rank}", venue.interfaces, venue.transport)
        self.venue, self._links, self._roster = venue, links, roster
        self.address.id = entries.door_id(venue, roster.ids[rank])
        self.address.secret = venue.published
        self._authenticator = Authenticator(self.address.id, *venue.secrets)
        self._lock = locks.new_rlock()
        self._waiting: dict[Connection, PeerAddress] = {}
        self._store: StoreWorker | None = None
        self._place: int | None = None  # Among the listed, once the store has it.
        self._thread = threads.Daemon("tensorwire-door", self._run)
        self._open_acceptor()
        with ExitStack() as unless_started:
            unless_started.callback(self._shut)
            self._stop, self._stopped = map(unless_started.enter_context, sockets.pair())
            try:
                self._thread.start()
            except BaseException as error:
                if not self._thread.withdraw():
                    unless_started.pop_all()
                    self.close()
                raise no_thread(rank) if isinstance(error, RuntimeError) else error from None
            unless_started.pop_all()

    def close(self) -> None:
        self._stop.close()
        # A finalizer that closes the job may run on that very thread.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def follow(self, roster: Roster) -> None:
        with self._lock:
            self._roster = roster
            self._tell_engine()

    def link_newcomers(self, roster: Roster, is_closed: Callable[[], bool]) -> None:
        admission.link_newcomers(self.venue, self._links, roster, is_closed)

    def applicants(self) -> tuple[str, ...]:
        with self._lock:
            return (*(encode(one.to_message()).decode() for one in self._admissible()),)

    def _admissible(self) -> list[PeerAddress]:
        members, spans_hosts = {*self._roster.ids}, self._spans_hosts()
        waiting = (one for one in self._waiting.values() if one.id not in members)
        return [one for one in waiting if one.network or not spans_hosts]

    def _spans_hosts(self) -> bool:
        return len({*map(self._links.host_of, self._roster.members)}) > 1

    def _tell_engine(self) -> None:
        self._links.engine.want_regroup(bool(self._admissible()))

    def _note(self, connection: Connection, address: PeerAddress | None) -> None:
        with self._lock:
            if self._waiting.get(connection) == address:
                return
            if address:
                self._waiting[connection] = address
            else:
                del self._waiting[connection]
            self._tell_engine()

    def _open_acceptor(self) -> None:
        self.loop, self.address.loopback, self.address.network = Loop(), [], []
        self._acceptor = Acceptor(self.loop, self._authenticator, self._serve)
        # By this name a newcomer also finds out that it shares this member's host.
        self.listen_on_host(self._acceptor, tcp=False)

    def _run(self) -> None:
        try:
            threads.despite_shortage(self._attend)
        finally:
            self._stopped.close()
            self._shut()

    def _attend(self) -> None:
        try:
            self.loop.spawn(self._advertise())
            self.loop.run(ready(self._stopped, READ))
        except MemoryError:
            self._acceptor.close()
            threads.despite_shortage(self._open_acceptor)
            raise

    def _shut(self) -> None:
        self._acceptor.close()
        if self._store:
            self._store.close(failed=True)
        else:
            self.venue.close()

    async def _serve(self, connection: Connection) -> None:
        try:
            while True:
                message = await connection.receive(_APPLICATION_BYTES, Deadline(_SILENCE_S).end)
                connection.post(**self._answer(connection, message))
        finally:
            self._note(connection, None)

    def _answer(self, connection: Connection, message: Message) -> Message:
        if message.get("admitted"):
            self._note(connection, None)
            return {"job": self._roster.job, "lost": self._links.engine.lost_peers()}
        if connection not in self._waiting and (reason := self._objection(message)):
            return {"refused": reason}
        address = PeerAddress.from_message(message.get("address"))
        own = network_address(connection)
        needs_network = not address.network and bool(own or self._spans_hosts())
        self._note(connection, None if needs_network else address)
        return {"network": [*self._links.own_addresses]} if needs_network else {}

    def _objection(self, application: Message) -> str:
        if application.get("version") != PROTOCOL_VERSION:
            return "it runs another version of tensorwire: install the same for every rank"
        if bool(application.get("encrypts")) != self.venue.secret.encrypts:
            return disagreement(
                "this process", "the job", other_encrypts=self.venue.secret.encrypts
            )
        try:
            descriptors.require(Needs.most_for_newcomers(len(self._waiting) + 1), "a member")
        except errors.Error as error:
            return str(error)
        return ""

    async def _advertise(self) -> None:
        while True:
            lost = {*self._links.engine.lost_peers()}
            live = [member for member in self._roster.members if member not in lost]
            place = live.index(self._links.member)
            if place >= len(entries.DOOR_KEYS):
                await sleep(_UNLISTED_PAUSE_S)
                continue
            # The job must run on whatever becomes of its store. A newcomer sees that for itself.
            with contextlib.suppress(Exception):
                await self._keep_listed(place, len(live))
            await sleep(_LISTED_PAUSE_S)

    async def _keep_listed(self, place: int, live: int) -> None:
        store = self._store_worker()
        if not self.address.loopback:
            self.listen_on_loopback(self._acceptor)
        key = entries.DOOR_KEYS[place]
        if place != self._place:  # Each key is set first, so no `get` blocks.
            for unused in (entries.KNOCK_KEY, *entries.DOOR_KEYS[live:]):
                await store.set(unused, BLANK)
        elif not self.address.network:
            await self._answer_knock(store)
        if self._spans_hosts() and not self.address.network:
            self.listen_on_network(self._acceptor, [*self._links.own_addresses])
        entry = encode(self.address.to_message())
        if place != self._place or await store.get(key) != entry:
            self._place = place if await store.set(key, entry) else None

    def _store_worker(self) -> StoreWorker:
        if self._store is None:
            served = served_store_under(self.venue.store)
            if served and self.venue.owns_store:
                served.serve_when_vacant()
            self._store = StoreWorker(
                self.venue.store, self.venue.name, close_store=self.venue.owns_store
            )
            self._store.start()
        return self._store

    async def _answer_knock(self, store: StoreWorker) -> None:
        entry = await store.get(entries.KNOCK_KEY)
        match decode(entry) if entry and entry.startswith(b"{") else None:
            case {"ids": list(ids), "store": list(proven)} if self.address.id in ids:
                self.listen_on_network(self._acceptor, proven)
