"""Rank 0's side of a join.

    member -> leader   version, id, rank, size, tcp, pid, handicap
    leader -> member   missing (any number of times), then plan
    member -> leader   card
    leader -> member   cards
    member -> leader   connected
    leader -> member   go, with every pid

Until the plan a rank may leave and be replaced. After it, either side may send `failed`.
"""

import contextlib
import os
import time
from collections.abc import Sized

from tensorwire._errors import Error, PeerLostError
from tensorwire._net.gate import Door, Gate
from tensorwire._net.line import GarbledError, Line, Message, decode, encode
from tensorwire._net.loop import Task, sleep
from tensorwire._net.sockets import describe
from tensorwire._rendezvous.card import BLANK, CARD_KEY, KNOCK_KEY, Card
from tensorwire._rendezvous.clerk import Backoff, Clerk
from tensorwire._rendezvous.interfaces import Interfaces
from tensorwire._rendezvous.needs import TELLING_S
from tensorwire._rendezvous.party import (
    ElsewhereError,
    Party,
    Terms,
    failure_message,
    name_ranks,
    network_address,
    raise_if_failed,
)

_LINGER_S = 1.0  # How long a failed join stays to tell the ranks that are still on their way.
_BULLETIN_S = 0.05


class Leader(Party):
    gate: Gate

    def __init__(self, terms: Terms, clerk: Clerk, interfaces: Interfaces) -> None:
        super().__init__(terms, clerk, interfaces)
        self.job = self.card.id
        if not terms.secret:
            self.card.secret = os.urandom(32).hex()
        door = Door(self.card.id, self.secret_for(self.card))
        self.gate = Gate(self.loop, door, self._serve, self._starve)
        self._planned = False
        self._verdict = ""
        self._linger = _LINGER_S
        self._callers: set[str] = set()
        self._failure: Error | None = None
        self._wants_tcp: dict[int, bool] = {}  # For every rank that has called.
        self._cards: dict[int, Message] = {}
        self._connected: set[int] = set()
        self._challenges: dict[str, Task] = {}

    async def meet(self) -> None:
        await self._gather()
        self.check_needs()
        self._broadcast(
            plan=sorted(set(filter(None, map(network_address, self.lines.values())))),
            tcp=any(self._wants_tcp.values()),
        )
        await self._hear_from_all(self._cards)
        self._broadcast(cards=[self._cards[rank] for rank in sorted(self._cards)])
        await self._hear_from_all(self._connected)
        self._broadcast(go=[self.pids[rank] for rank in range(self.terms.size)])
        for line in self.lines.values():
            await line.flush()

    async def _hear_from_all(self, heard: Sized) -> None:
        while len(heard) < len(self.lines):
            if self._failure:
                raise self._failure
            await self.changed.wait()

    def holdup(self) -> str:
        if self._planned:
            late = self.lines.keys() - self._connected
            return self.clerk.trouble or f"{name_ranks(late)} did not connect to the others"
        notes = [self._verdict or f"missing {self._missing()}", self.clerk.trouble]
        if self.gate.refusals:
            notes.append("a caller with another TENSORWIRE_SECRET was turned away")
        if self.card.network:
            notes.append(f"rank 0 listened on {', '.join(map(describe, self.card.network))}")
        return "; ".join(filter(None, notes))

    def abandon(self, error: BaseException) -> None:
        try:
            if self._planned:
                # After "go", the core reads what we send.
                if len(self._connected) < len(self.lines):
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
        self.listen_on_host(self.gate, tcp=True)
        chores = [self.loop.spawn(self._advertise()), self.loop.spawn(self._report_missing())]
        while len(self.lines) < self.terms.size - 1 and not self._verdict:
            await self.changed.wait()
        if self._verdict:
            leave = time.monotonic() + self._linger
            while len(self._callers) < self.terms.size - 1 and time.monotonic() < leave:
                await self.changed.wait(leave - time.monotonic())
            raise Error(self._verdict)
        self._planned = True
        # Before anyone returns: a member's next join must not find this one still open.
        self.gate.close()
        for task in [*chores, *self._challenges.values()]:
            task.cancel()
        await self.clerk.set(CARD_KEY, BLANK)

    def _missing(self) -> str:
        unseen = set(range(1, self.terms.size)) - self._wants_tcp.keys()
        gone = self._wants_tcp.keys() - self.lines.keys()
        notes = [name_ranks(unseen)] if unseen else []
        return ", and ".join(notes + [f"{name_ranks(gone)} (came and left)"] * bool(gone))

    def _broadcast(self, **message: object) -> None:
        for line in self.lines.values():
            line.post(**message)

    async def _report_missing(self) -> None:
        """Keep the members able to say who is missing, should their time run out first."""
        while True:
            await self.changed.wait()
            reported = None
            while reported != set(self.lines):
                await sleep(_BULLETIN_S)
                reported = set(self.lines)
                self._broadcast(missing=self._missing())

    async def _advertise(self) -> None:
        """Keep our card in the store. Each key is set before it is read, so no `get` blocks."""
        backoff = Backoff()
        while True:
            entry = encode(self.card.to_message())
            published = await self.clerk.set(KNOCK_KEY, BLANK)
            published = published and await self.clerk.set(CARD_KEY, entry)
            await sleep(0.005)
            await backoff.pause()
            while published and (found := await self.clerk.get(CARD_KEY)) == entry:
                if not self.card.network and self._answer_knock(await self.clerk.get(KNOCK_KEY)):
                    break
                await backoff.pause()
            else:
                rival = Card.from_entry(found) if published else None
                if rival and rival.id != self.card.id and rival.id not in self._challenges:
                    self._challenges[rival.id] = self.loop.spawn(self._challenge(rival))

    def _answer_knock(self, entry: bytes | None) -> bool:
        """Listen on the network, once a rank on another host has asked for that."""
        try:
            knock = decode(entry or BLANK)
        except GarbledError:
            return False
        if knock.get("id") != self.card.id or not isinstance(knock.get("store"), list):
            return False
        self.listen_on_network(self.gate, knock["store"])
        return True

    async def _challenge(self, rival: Card) -> None:
        """Another card replaced ours. If its owner is alive and of this job, rank 0 is doubled."""
        try:
            with contextlib.closing(await self.call(rival, self.secret_for(rival))) as line:
                self.introduce(line)
                if isinstance(verdict := (await line.receive()).get("failed"), str):
                    self._callers.add(rival.id)
                    self._fail(verdict)
        except ElsewhereError:
            if not (self.card.network or self._verdict):  # It can then call us instead.
                self.listen_on_network(self.gate, [])
        except OSError:
            pass
        del self._challenges[rival.id]

    def _fail(self, verdict: str) -> None:
        self._verdict = self._verdict or verdict
        self._broadcast(failed=self._verdict)
        while self.lines:
            line = self.lines.popitem()[1]
            line.kept = False
            line.hang_up()
        self.changed.notify()

    def _fail_for_want(self, shortage: str) -> None:
        self._linger = max(self._linger, TELLING_S)
        self._fail(f"cannot join {self.terms.name!r}: {shortage}")

    def _starve(self, _: OSError) -> None:
        """Sending away those who are here frees the descriptors with which to tell the rest."""
        self._fail_for_want(str(self.terms.needs.shortage()))

    def _objection(self, hello: Message) -> str:
        terms, rank, size = self.terms, hello.get("rank"), hello.get("size")
        if hello.get("version") != terms.version:
            return (
                f"rank {rank} speaks protocol version {hello.get('version')} and rank 0 speaks "
                f"version {terms.version}: install the same tensorwire for every rank"
            )
        if size != terms.size:
            return f"rank {rank} says the size is {size}, but rank 0 says {terms.size}"
        if not isinstance(rank, int) or not 0 <= rank < terms.size:
            raise GarbledError("received a malformed rank")
        if rank == 0 or rank in self.lines:
            return f"duplicate rank {rank}: two processes claim it"
        return ""

    async def _serve(self, line: Line) -> None:
        hello = await line.receive()
        if self._planned:
            return
        self._callers.add(str(hello.get("id")))
        if hello.get("handicap"):
            self._fail_for_want(str(hello["handicap"]))
        if objection := self._verdict or self._objection(hello):
            self._fail(f"cannot join {self.terms.name!r}: {objection}")
            line.post(failed=self._verdict)
            return
        rank = hello["rank"]
        self.lines[rank], line.kept = line, True
        self._wants_tcp[rank] = bool(hello.get("tcp"))
        self.pids[rank] = pid if isinstance(pid := hello.get("pid"), int) else 0
        line.post(missing=self._missing())
        self.changed.notify()
        try:
            await self._follow(rank, line)
        except Error as error:
            self._failure = self._failure or error
        except OSError:
            if self._planned:
                lost = PeerLostError(f"rank {rank} was lost while joining", rank)
                self._failure = self._failure or lost
            else:
                self.lines.pop(rank, None)
                line.kept = False
        self.changed.notify()

    async def _follow(self, rank: int, line: Line) -> None:
        message = await line.receive()
        if not self._planned:
            raise GarbledError("spoke out of turn")
        raise_if_failed(message)
        self._cards[rank] = Card.from_message(message.get("card")).to_message()
        self.changed.notify()
        raise_if_failed(await line.receive())
        self._connected.add(rank)
