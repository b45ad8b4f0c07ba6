"""A server's loop. It never waits for any one rank, so a stalled client holds up nobody."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import tensorwire as tw
from tensorwire.codecs import Codec, decode, encode, from_description
from tensorwire.lowlevel import Deadline
from tensorwire.params import _protocol as protocol
from tensorwire.params._holds import HeldParts, Part
from tensorwire.params._listener import Listener
from tensorwire.params._memory import Reserve, is_small
from tensorwire.params._pending import Commit, PendingCommits, timeout_text
from tensorwire.params._shard import Shard
from tensorwire.params._table import Action

_CLOSED = "ClosedError", "the client is closed"
_ABANDONED = "Error", "it was abandoned"


class Serving:
    def __init__(
        self,
        groups: protocol.Groups,
        shard: Shard,
        clients: list[int] | None,
        sync: bool,
        codecs: list[Codec],
    ) -> None:
        """Without `clients` it takes whoever connects, for as long as the groups are open."""
        self._groups, self._shard, self._sync, self._codecs = groups, shard, sync, codecs
        self._rank, self._lead = groups.requests.rank, groups.servers[0]
        self._reserve = Reserve()
        self._listener = Listener(groups.requests, self._reserve)
        self.takes_all = clients is None
        # After the listener has counted them, so that none falls between the two.
        self._pending = PendingCommits(
            range(1, groups.requests.size) if clients is None else clients
        )
        self._prepared, self._deferred = HeldParts(), HeldParts()
        self._syncing: deque[tuple[int, int, int, bool]] = deque()
        """For each deferred request: its SYNC's number, client, id, and if it is a PREPARE."""
        self._syncs = 0
        self._answering: dict[int, dict[int, tw.Request[None]]] = {}
        """By client and tag, the answers that may still be on their way."""
        self._fed_back: dict[int, int] = {}
        """The id of each client's latest request with error feedback that was applied."""
        self._forgotten: set[int] = set()
        self._follows = self._rank != self._lead
        self._leads = not self._follows
        self.pausing = False

    def _serve(self) -> None:
        pending, take, handlers = self._pending, self._listener.take, self._HANDLERS
        while (pending.clients or self._follows or self.takes_all) and not self.pausing:
            rank, tag, message = take(pending.soonest.left() if pending.waiting else None)
            if (newcomers := self._listener.newcomers()) and self.takes_all:
                pending.clients.update(newcomers)
            handler = handlers.get(message[0])
            if handler is None:
                self._on_request(rank, tag, message)
            else:
                handler(self, rank, tag, message[1], message[2])
            del message  # Its memory may be needed for the next.
            if self._syncing and not self._prepared.parts:
                self._resume(self._syncs)
            if pending.waiting:
                self._release()

    def run(self) -> None:
        """Until nobody is left to serve, or `pause`."""
        pending = self._pending
        try:
            self._serve()
        finally:
            self._listener.stop()
        if self._leads and not pending.clients and not self.takes_all:
            self._leads = False
            self._tell(self._groups.servers, protocol.RETIRE)

    def add_own_client(self) -> None:
        """Any thread may call it."""
        self._pending.clients.add(self._rank)

    def holds_parts(self) -> bool:
        return bool(self._prepared.parts)

    def pause(self) -> None:
        """For a signal's handler, at any point of `run`."""
        self.pausing = True
        with contextlib.suppress(tw.ClosedError):
            self._groups.requests.isend(protocol.request(protocol.WAKE), self._rank)

    def _on_request(self, client: int, tag: int, request: protocol.Request) -> None:
        preparing = request[0] == protocol.PREPARE
        operation, payload, option, encoding, reply_codec = request[1] if preparing else request
        try:
            if client not in self._pending.clients:
                raise ValueError(
                    f"rank {client} is not a client of the server at rank {self._rank}"
                )
            if encoding:
                payload = decode(payload, *self._codecs, builds=False)
            codec = reply_codec and from_description(reply_codec, *self._codecs)
        except Exception as error:
            self._refuse(client, tag, error)
            return
        if preparing or self._prepared.parts:
            part = Part(client, tag, operation, payload, option, encoding, codec)
            if preparing:
                return self._prepare(part, may_defer=True)
            if self._may_be_stale(part):
                return self._defer(part, preparing=False)
        self._carry_out(client, tag, (operation, payload, option, encoding, codec))

    def _carry_out(self, client: int, tag: int, decoded: protocol.Request) -> None:
        operation, payload, option, encoding, codec = decoded
        shard = self._shard
        try:
            if operation in protocol.WRITES:
                self._check_write(payload)
            action = shard.planners[operation](payload, option)
            shard.torn = True
            result = action()
        except Exception as error:
            shard.torn = False
            self._refuse(client, tag, error)
            return
        shard.torn = False
        if encoding == protocol.FED_BACK:
            self._fed_back[client] = tag
        self._answer(client, tag, operation, result, codec)

    def _prepare(self, part: Part, may_defer: bool) -> None:
        try:
            if part.operation in protocol.WRITES:
                self._check_write(part.payload)
            plan = self._shard.planners[part.operation](part.payload, part.option)
        except Exception as error:
            if may_defer and self._may_be_stale(part):
                self._defer(part, preparing=True)
            else:
                self._refuse(part.client, part.call_id, error)
            return
        if part.client not in self._forgotten:
            part.plan = plan if part.operation in protocol.WRITES else None
            self._prepared.add(part)
        self._reply(part.client, part.call_id, (None,))

    def _check_write(self, values: Mapping[str, Any]) -> None:
        held = self._shard.table.values
        for key in values:
            if key not in held and not self._shard.owns(key):
                raise ValueError(
                    f"{key!r} belongs to another of the servers {self._groups.servers}: "
                    "every client and server must be given the same servers"
                )
        if self._prepared.parts:
            self._prepared.check_shapes(values)
        is_full = self._reserve.mapping is None and not self._reserve.regain()
        if is_full and not (values.keys() <= held.keys() and is_small(values)):
            raise MemoryError

    def _may_be_stale(self, part: Part) -> bool:
        """Whether the lead may already have carried out something that this must come after."""
        return self._follows and (
            self._prepared.conflict_with(part) or self._deferred.conflict_with(part)
        )

    def _defer(self, part: Part, preparing: bool) -> None:
        self._syncs += 1
        self._deferred.add(part)
        self._syncing.append((self._syncs, part.client, part.call_id, preparing))
        self._tell([self._lead], protocol.SYNC, self._syncs)

    def _resume(self, synced: int) -> None:
        while self._syncing and self._syncing[0][0] <= synced:
            _, client, call_id, preparing = self._syncing.popleft()
            part = self._deferred.pop(client, call_id)
            if part is not None and preparing:
                self._prepare(part, may_defer=False)
            elif part is not None:
                decoded = part.operation, part.payload, part.option, part.encoding, part.codec
                self._carry_out(client, call_id, decoded)

    def _answer(
        self, client: int, tag: int, operation: int, result: Any, codec: Codec | None
    ) -> None:
        try:
            body = result if codec is None else encode(result, codec)
            reply = self._groups.replies.isend((body,), client, tag)
        except Exception as error:
            if operation in protocol.READS or not protocol.is_shortage(error):
                return self._refuse(client, tag, error)
            reply = self._reserve.retry(self._groups.replies.isend, (result,), client, tag)
        if not reply.done():
            earlier = self._answering.get(client, {}).items()
            self._answering[client] = {its: one for its, one in earlier if not one.done()}
            self._answering[client][tag] = reply
            if operation == protocol.SAVE:
                self._shard.table.lend(result["values"], reply)
            elif operation in (protocol.GET, protocol.ADD):
                self._shard.table.lend(result, reply)

    def _refuse(self, client: int, tag: int, error: Exception) -> None:
        if protocol.is_shortage(error):
            self._reserve.give_up()
        self._reply(client, tag, protocol.failure_of(error))

    def _reply(self, client: int, tag: int, reply: object) -> None:
        self._reserve.retry(self._groups.replies.isend, reply, client, tag)

    def _tell(
        self, servers: Iterable[int], operation: int, payload: Any = None, option: Any = None
    ) -> None:
        request = protocol.request(operation, payload, option)
        for server in servers:
            if server != self._rank:
                self._reserve.retry(self._groups.requests.isend, request, server)

    def _on_commit(self, client: int, tag: int, call_id: int, option: Any) -> None:
        part = self._prepared.get(client, call_id)
        if part is None:  # Another of its threads has closed the client.
            self._reply(client, tag, _CLOSED)
            return
        servers, timeout, left = option
        commit = Commit(client, part.operation, call_id, servers, timeout, Deadline(left))
        in_step = self._sync and part.operation == protocol.PUSH
        if in_step or part.operation in (protocol.BARRIER, protocol.JOIN):
            self._pending.add(commit)
        else:
            self._order([commit])

    def _on_abandon(self, client: int, tag: int, call_id: int, option: tuple[bool, int]) -> None:
        committed, receipt = option
        self._withdraw(client, call_id, committed)
        self._reply(client, receipt, (None,))

    def _on_outcome(self, client: int, tag: int, call_id: int, _: None) -> None:
        self._withdraw(client, call_id, committed=True)
        self._reply(client, tag, (self._fed_back.get(client) == call_id,))

    def _withdraw(self, client: int, call_id: int, committed: bool) -> None:
        for tag in (call_id, call_id + 1):
            self._listener.refused.discard((client, tag))
            if answer := self._answering.get(client, {}).pop(tag, None):
                answer.cancel()
        self._deferred.pop(client, call_id)
        part = self._prepared.get(client, call_id)
        if part is None:
            return
        part.abandoned = True
        if self._rank == self._lead:
            self._discard(client, call_id)
        elif committed:  # This goes ahead of the SYNC for any later request of that client.
            self._tell([self._lead], protocol.DISCARD, client, call_id)
        else:
            self._prepared.pop(client, call_id)

    def _discard(self, client: int, call_id: int) -> None:
        commit = self._pending.waiting.get(client)
        if commit is not None and commit.call_id == call_id:
            del self._pending.waiting[client]
        if self._prepared.get(client, call_id):
            self._tell(self._groups.servers, protocol.RUN, [(client, call_id)], _ABANDONED)
            self._run([(client, call_id)], _ABANDONED)

    def _release(self) -> None:
        if ready := self._pending.take_ready():
            self._order(ready)
        for commit, absent in self._pending.take_expired():
            self._order([commit], ("TimeoutError", timeout_text(commit, absent)))

    def _order(self, commits: list[Commit], failure: protocol.Failure | None = None) -> None:
        entries = [(commit.client, commit.call_id) for commit in commits]
        parts = self._take_prepared(entries)
        # Nobody has been told yet, so it can still be called off.
        verdict = failure or _attempt(self._plan, parts)
        failure = None if callable(verdict) else verdict
        self._tell(commits[0].servers, protocol.RUN, entries, failure)
        self._finish(parts, verdict)

    def _run(self, entries: list[Any], failure: protocol.Failure | None) -> None:
        """Do as the lead has done: carry out prepared parts, or with a `failure` discard them."""
        if parts := self._take_prepared(entries):
            # A read can still fail by itself. The other servers may have written already.
            attempt = _attempt if parts[0].operation in protocol.READS else self._reserve.retry
            self._finish(parts, failure or attempt(self._plan, parts))

    def _take_prepared(self, entries: list[Any]) -> list[Part]:
        return [part for entry in entries if (part := self._prepared.pop(*entry))]

    def _plan(self, parts: list[Part]) -> Action:
        """Several are the pushes of one step, or only wait."""
        first = parts[0]
        first.plan = None
        if first.operation == protocol.PUSH:
            return self._shard.trained().plan_step([part.payload for part in parts])
        return self._shard.planners[first.operation](first.payload, first.option)

    def _finish(self, parts: list[Part], verdict: Action | protocol.Failure) -> None:
        result = None
        if callable(verdict) and parts[0].operation in protocol.READS:
            try:
                result = verdict()
            except Exception as error:
                verdict = protocol.failure_of(error)
        elif callable(verdict):
            # If this raises, as an optimizer may, the server ends and nobody sees half an update.
            self._shard.torn = True
            may_repeat = parts[0].operation in protocol.WRITES
            result = self._reserve.retry(verdict) if may_repeat else verdict()
            self._shard.torn = False
        for part in parts:
            if callable(verdict) and part.encoding == protocol.FED_BACK:
                self._fed_back[part.client] = part.call_id
            if part.abandoned:
                continue
            if callable(verdict):
                self._answer(part.client, part.call_id + 1, part.operation, result, part.codec)
            else:
                self._reply(part.client, part.call_id + 1, verdict)

    def _on_lost(self, rank: int, *_: Any) -> None:
        self._drop(rank)
        if self.takes_all:  # Nothing more can come from it, and there is no end to such ranks.
            self._forgotten.discard(rank)
            self._answering.pop(rank, None)
            self._fed_back.pop(rank, None)
        if rank == self._lead:
            self._lose_lead()

    def _drop(self, client: int) -> None:
        if client in self._pending.clients:
            self._pending.clients.remove(client)
            # Its commit may still be on the way from the lead, so only the lead can decide this.
            if self._rank == self._lead:
                self._pending.waiting.pop(client, None)
                self._tell(self._groups.servers, protocol.FORGET, client)
                self._forget(client, _CLOSED)

    def _forget(self, client: int, failure: protocol.Failure) -> None:
        self._forgotten.add(client)
        for call_id in [*self._prepared.parts.get(client, ())]:
            self._run([(client, call_id)], failure)

    def _lose_lead(self) -> None:
        self._follows = False
        failure = (
            "PeerLostError",
            f"the parameter server at rank {self._lead} has ended or was lost",
        )
        for client in range(self._groups.requests.size):
            self._forget(client, failure)

    # Not bound methods, whose cycle would keep the groups of a dropped server open.
    _HANDLERS: ClassVar[dict[int, Callable[["Serving", int, int, Any, Any], None]]] = {
        protocol.COMMIT: _on_commit,
        protocol.ABANDON: _on_abandon,
        protocol.OUTCOME: _on_outcome,
        protocol.LEAVE: lambda self, rank, *_: self._drop(rank),
        protocol.RUN: lambda self, rank, tag, entries, failure: self._run(entries, failure),
        protocol.FORGET: lambda self, rank, tag, client, _: self._forget(client, _CLOSED),
        protocol.RETIRE: lambda self, *_: self._lose_lead(),
        protocol.SYNC: lambda self, rank, tag, count, _: self._tell([rank], protocol.SYNCED, count),
        protocol.SYNCED: lambda self, rank, tag, count, _: self._resume(count),
        protocol.DISCARD: lambda self, rank, tag, client, call_id: self._discard(client, call_id),
        protocol.WAKE: lambda *_: None,
        protocol.LOST: _on_lost,
        protocol.REFUSED: lambda self, rank, tag, failure, _: self._reply(rank, tag, failure),
    }


def _attempt(plan: Callable[[list[Part]], Action], parts: list[Part]) -> Action | protocol.Failure:
    try:
        return plan(parts)
    except Exception as error:
        return protocol.failure_of(error)
