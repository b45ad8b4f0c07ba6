"""Linking the newcomers that a regroup has admitted. Each is called by all that rank before it."""

import contextlib
from collections.abc import Callable, Iterable

from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap.linking import Links
from tensorwire._bootstrap.needs import Needs
from tensorwire._bootstrap.net import descriptors
from tensorwire._bootstrap.net.connection import Connection, GarbledError, Message
from tensorwire._bootstrap.net.loop import Flag
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire._bootstrap.roster import Roster
from tensorwire._bootstrap.station import Station
from tensorwire._bootstrap.venue import Venue

_LEAST_PATIENCE_S = 10.0
_LOOK_AGAIN_S = 0.1
_CALLS = 3  # A newcomer that is short of time or descriptors drops its oldest handshakes.


def link_newcomers(
    venue: Venue, links: Links, roster: Roster, is_closed: Callable[[], bool]
) -> None:
    """On a survivor. A newcomer that cannot be linked is lost."""
    station = Station("this rank", venue.interfaces, venue.transport)
    admission = Admission(station, venue, links, roster, roster.members[roster.survivor_count :])
    with descriptors.room_for(Needs.most_for_newcomers(len(roster.newcomers))):
        station.loop.run(admission.complete(is_closed))


class Admission:
    """One rank's links with `peers`."""

    def __init__(
        self, station: Station, venue: Venue, links: Links, roster: Roster, peers: Iterable[int]
    ) -> None:
        self.roster, self.links = roster, links
        self._station, self._venue = station, venue
        self._unlinked, self._answered = {*peers}, set[int]()
        self._changed = Flag()
        self._patience = max(links.settings.host_timeout, _LEAST_PATIENCE_S)
        self._deadline = Deadline(self._patience)
        own_host = links.host_of(links.member)
        # Where the newcomers are is not known yet.
        self._ranks_here = sum(links.hosts.get(one, own_host) == own_host for one in roster.members)
        for peer in self._unlinked:
            links.engine.expect(peer)

    async def complete(self, is_closed: Callable[[], bool]) -> None:
        newcomers = self.roster.members[self.roster.survivor_count :]
        for peer, address in zip(newcomers, self.roster.newcomers, strict=True):
            if peer > self.links.member:
                self._station.loop.spawn(self._call(peer, address))
        while self._unlinked and not self._deadline.has_passed():
            if is_closed():
                raise errors.ClosedError("the communicator closed in regroup()")
            await self._changed.wait(_LOOK_AGAIN_S)
        for peer in [*self._unlinked]:
            self._give_up(peer, f"it did not answer for {self._patience:g} s")

    def note_lost(self, members: Iterable[int]) -> None:
        """One that has not called yet never will."""
        for peer in self._unlinked.intersection(members) - self._answered:
            if peer < self.links.member:
                self._give_up(peer, "the others lost it")

    async def answer(self, connection: Connection, hello: Message) -> None:
        peer, host = hello.get("member"), hello.get("host")
        is_ours = (hello.get("job"), hello.get("regroups")) == (
            self.roster.job,
            self.roster.regroups,
        )
        if not (is_ours and isinstance(peer, int) and isinstance(host, int)):
            return
        if peer in self._unlinked - self._answered:
            self._answered.add(peer)
            connection.post(host=self.links.host_of(self.links.member))
            try:
                await connection.receive()  # The caller may have given up on us long ago.
            except OSError as error:
                return self._give_up(peer, str(error))
            await self._link(peer, host, connection)

    async def _call(self, peer: int, address: PeerAddress) -> None:
        try:
            with contextlib.closing(await self._reach(address)) as connection:
                await self._link(peer, await self._introduce(connection), connection)
        except OSError as error:
            self._give_up(peer, str(error))

    async def _reach(self, address: PeerAddress) -> Connection:
        for _ in range(_CALLS - 1):
            with contextlib.suppress(OSError):
                return await self._station.call(address, self._venue.secrets)
        return await self._station.call(address, self._venue.secrets)

    async def _introduce(self, connection: Connection) -> int:
        """Returns the newcomer's host."""
        roster, own = self.roster, self.links.member
        connection.post(
            job=roster.job, regroups=roster.regroups, member=own, host=self.links.host_of(own)
        )
        answer = await connection.receive()
        if answer.get("wants_roster"):
            hosts = [*map(self.links.host_of, roster.members[: roster.survivor_count])]
            connection.post(roster=roster.to_message(), hosts=hosts)
            answer = await connection.receive()
        if not isinstance(host := answer.get("host"), int):
            raise GarbledError("received a malformed host")
        connection.post(links=True)
        return host

    async def _link(self, peer: int, host: int, connection: Connection) -> None:
        self.links.hosts[peer] = host
        try:
            await connection.flush()
            await self.links.attach(peer, connection, self._ranks_here)
        except (OSError, errors.Error) as error:
            self._give_up(peer, str(error))
        else:
            self._settle(peer)

    def _give_up(self, peer: int, why: str) -> None:
        self.links.engine.drop(peer, f"regroup() could not link with it: {why}", False)
        self._settle(peer)

    def _settle(self, peer: int) -> None:
        self._unlinked.discard(peer)
        self._deadline = Deadline(self._patience)
        self._changed.notify()
