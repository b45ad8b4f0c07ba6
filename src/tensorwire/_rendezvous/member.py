"""A member's side of a join: find rank 0, then connect to the other members."""

import time
from typing import Any

from tensorwire._errors import Error, PeerLostError
from tensorwire._net.gate import Door, Gate, RefusedError
from tensorwire._net.line import GarbledError, Line, Message, encode
from tensorwire._net.loop import Task
from tensorwire._net.sockets import describe, out_of_descriptors
from tensorwire._rendezvous.card import BLANK, CARD_KEY, KNOCK_KEY, Card
from tensorwire._rendezvous.clerk import REFUSAL_GRACE_S, Backoff, Clerk
from tensorwire._rendezvous.interfaces import Interfaces
from tensorwire._rendezvous.party import (
    ElsewhereError,
    Party,
    Terms,
    failure_message,
    name_ranks,
    network_address,
    raise_if_failed,
)


def _give_up(error: OSError) -> None:
    raise error


class Member(Party):
    def __init__(self, terms: Terms, clerk: Clerk, interfaces: Interfaces) -> None:
        super().__init__(terms, clerk, interfaces)
        self._secret = b""
        self._planned = self._connected = False
        self._missing = ""
        self._problems: dict[int, str] = {}
        self._refused_since: dict[str, float] = {}
        self._knocking = self._found_finished = False

    async def meet(self) -> None:
        plan = await self._wait_for_plan()
        self._planned = True
        leader = self.lines[0]
        self.gate = Gate(self.loop, Door(self.card.id, self._secret), self._serve, _give_up)
        if self.terms.rank < self.terms.size - 1:  # Each calls those below it.
            self.listen_on_host(self.gate, tcp=bool(plan.get("tcp")))
            if plan["plan"]:
                own = network_address(leader)
                self.listen_on_network(self.gate, [own] if own else plan["plan"])
        leader.post(card=self.card.to_message())
        try:
            cards = await self._expect("cards")
            self.loop.spawn(self._connect(list(map(Card.from_message, cards))))
            self.pids = dict(enumerate(await self._expect("go")))
        except Error:  # Our TimeoutError is an OSError too.
            raise
        except OSError:
            raise PeerLostError("rank 0 was lost while joining", 0) from None

    def holdup(self) -> str:
        if self._planned:
            late = set(range(self.terms.size)) - {self.terms.rank} - self.lines.keys()
            if not late:
                return "other ranks have not connected to each other"
            reasons = [self._problems[rank] for rank in sorted(late) if rank in self._problems]
            return "; ".join([f"no connection with {name_ranks(late)}", *reasons[:3]])
        if self._missing:
            return f"missing {self._missing}" + ("" if self.lines else "; rank 0 came and left")
        if self._found_finished and not self.clerk.trouble:
            return (
                "missing rank 0: its last join under this name is over. If that was this one, "
                f"another process came first and this is a duplicate rank {self.terms.rank}"
            )
        reason = self.clerk.trouble or self._problems.get(0, "it has no entry in the store")
        return f"missing rank 0: {reason}"

    def abandon(self, error: BaseException) -> None:
        try:
            if self._planned and not self._connected:  # After that, the core may read what we send.
                self.lines[0].post(**failure_message(error, self.terms.rank))
        finally:
            super().abandon(error)

    async def _expect(self, key: str) -> Any:
        message = await self.lines[0].receive()
        raise_if_failed(message)
        if key not in message:
            raise GarbledError("spoke out of turn")
        return message[key]

    async def _wait_for_plan(self) -> Message:
        while True:
            await self._find_leader()
            self.introduce(self.lines[0])
            try:
                while "plan" not in (message := await self.lines[0].receive()):
                    raise_if_failed(message)
                    self._missing = str(message.get("missing"))
                return message
            except Error:
                raise
            except OSError:  # Rank 0 gave up or died. Another may take its place.
                self.lines.pop(0).close()

    async def _find_leader(self) -> None:
        """Reread the store while calling, since a stale card may lead somewhere silent."""
        backoff = Backoff()
        card: Card | None = None
        caller: Task | None = None
        while 0 not in self.lines:
            entry = await self.clerk.get(CARD_KEY)
            found, self._found_finished = Card.from_entry(entry), entry == BLANK
            if 0 in self.lines:
                break
            if found and found != card:
                if caller:
                    caller.cancel()
                card, self._knocking = found, False
                caller = self.loop.spawn(self._call_leader(found))
            elif found and self._knocking:
                knock = {"id": found.id, "store": self.interfaces.store_addresses()}
                await self.clerk.set(KNOCK_KEY, encode(knock))
            if 0 not in self.lines:
                await self.changed.wait(backoff.seconds())

    async def _call_leader(self, card: Card) -> None:
        self.job, self._secret = card.id, self.secret_for(card)
        await self._keep_calling(0, card)
        self.changed.notify()

    async def _keep_calling(self, rank: int, card: Card) -> None:
        backoff = Backoff()
        places = ", ".join(map(describe, card.network)) or "this host"
        self._problems[rank] = f"rank {rank} does not answer at {places}"
        while True:
            try:
                self.lines[rank] = await self.call(card, self._secret)
                return
            except OSError as error:
                if out_of_descriptors(error):
                    raise
                self._note(rank, card, error)
            await backoff.pause()

    def _note(self, rank: int, card: Card, error: OSError) -> None:
        self._problems[rank] = f"cannot reach rank {rank} ({error})"
        if isinstance(error, ElsewhereError):
            self._knocking = True
        if isinstance(error, RefusedError):
            now = time.monotonic()
            if now - self._refused_since.setdefault(card.id, now) > REFUSAL_GRACE_S:
                raise Error(f"cannot join {self.terms.name!r}: rank {rank} refused us ({error})")

    async def _connect(self, cards: list[Card]) -> None:
        for rank, card in enumerate(cards[: self.terms.rank - 1], start=1):
            self.loop.spawn(self._call_member(rank, card))
        while len(self.lines) < self.terms.size - 1:
            await self.changed.wait()
        if self.gate:
            self.gate.close()
        self.check_needs()
        for line in self.lines.values():
            await line.flush()
        self._connected = True
        self.lines[0].post(connected=True)

    async def _call_member(self, rank: int, card: Card) -> None:
        await self._keep_calling(rank, card)
        self.lines[rank].post(rank=self.terms.rank)
        self.changed.notify()

    async def _serve(self, line: Line) -> None:
        rank = (await line.receive()).get("rank")
        if isinstance(rank, int) and self.terms.rank < rank < self.terms.size:
            line.kept = self.lines.setdefault(rank, line) is line
            self.changed.notify()
