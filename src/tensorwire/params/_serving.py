"""A server's loop. It never waits for any one rank, so a stalled client holds up nobody."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tensorwire import _errors
from tensorwire._core import Request, wait_any
from tensorwire._sentinels import ANY
from tensorwire.codecs import Codec, _messages
from tensorwire.params import _protocol as protocol
from tensorwire.params._lobby import Commit, Lobby, timeout_text
from tensorwire.params._shard import Shard
from tensorwire.params._table import layout_of

_WRITES = frozenset({protocol.STORE, protocol.SWAP, protocol.ADD, protocol.LOAD})


class Part(NamedTuple):
    """What a staged request asks of this server."""

    operation: int
    payload: Any
    option: Any
    codec: Codec | None


class Serving:
    def __init__(
        self,
        lines: protocol.Lines,
        shard: Shard,
        clients: list[int],
        sync: bool,
        codecs: list[Codec],
    ) -> None:
        self._lines, self._shard, self._sync, self._codecs = lines, shard, sync, codecs
        self._rank, self._lead = lines.requests.rank, lines.servers[0]
        self._lobby = Lobby(clients)
        self._staged: dict[tuple[int, int], Part] = {}
        self._forgotten: set[int] = set()
        self._follows = self._rank != self._lead
        self._handlers: dict[int, Callable[[int, int, Any, Any], None]] = {
            protocol.COMMIT: self._on_commit,
            protocol.ABANDON: self._on_abandon,
            protocol.LEAVE: lambda rank, *_: self._drop(rank),
            protocol.RUN: lambda rank, tag, entries, failure: self._run(entries, failure),
            protocol.FORGET: lambda rank, tag, client, _: self._forget(client),
            protocol.RETIRE: lambda *_: self._lose_lead(),
        }

    def run(self) -> None:
        requests, lobby = self._lines.requests, self._lobby
        # A receive for each rank, because one from ANY would not report a death.
        listening = {requests.irecv(rank, ANY): rank for rank in range(requests.size)}
        try:
            while lobby.clients or self._follows:
                try:
                    arrived = wait_any(listening, lobby.patience() if lobby.waiting else None)
                except _errors.TimeoutError:
                    pass
                else:
                    rank = listening.pop(arrived)
                    if self._take(arrived, rank):
                        listening[requests.irecv(rank, ANY)] = rank
                if lobby.waiting:
                    self._release()
        finally:
            for request in listening:
                request.cancel()
        if self._rank == self._lead:
            self._tell(self._lines.servers, protocol.RETIRE)

    def _take(self, arrived: Request[Any], rank: int) -> bool:
        """Deal with one request, and say whether to go on listening to its rank."""
        try:
            message = arrived.wait()
        except (_errors.PeerLostError, MemoryError) as error:
            if isinstance(error, MemoryError):  # The message cannot be got out of the way.
                text = f"the parameter server drops rank {rank}: {error}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            self._drop(rank)
            if rank == self._lead:
                self._lose_lead()
            return False
        except (TypeError, ValueError) as error:  # It holds what cannot be built here.
            self._reply(rank, _tag_of(arrived), protocol.failure_of(error))
            return True
        handler = self._handlers.get(message[0])
        if handler is None:
            self._on_request(rank, _tag_of(arrived), message)
        else:
            handler(rank, _tag_of(arrived), message[1], message[2])
        return True

    def _on_request(self, client: int, tag: int, request: protocol.Request) -> None:
        staging = request[0] == protocol.STAGE
        operation, payload, option, encoded, reply_codec = request[1] if staging else request
        try:
            if client not in self._lobby.clients:
                raise ValueError(
                    f"rank {client} is not a client of the server at rank {self._rank}"
                )
            if encoded:
                payload = _messages.decode(payload, *self._codecs)
            codec = reply_codec and _messages.described(*reply_codec, self._codecs)  # type: ignore[call-arg]
            if operation in _WRITES:
                self._check_write(payload)
            action = self._shard.planners[operation](payload, option)
            if not staging:
                self._answer(client, tag, operation, action(), codec)
                return
        except Exception as error:
            self._reply(client, tag, protocol.failure_of(error))
            return
        if client not in self._forgotten:
            self._staged[client, tag] = Part(operation, payload, option, codec)
        self._reply(client, tag, (None,))

    def _check_write(self, values: Mapping[str, Any]) -> None:
        for key in values:
            if key not in self._shard.table.values and not self._shard.owns(key):
                raise ValueError(
                    f"{key!r} belongs to another of the servers {self._lines.servers}: "
                    "every client and server must be given the same servers"
                )
        # What was staged has been promised to succeed, so its keys must keep their shapes.
        for (client, _), part in self._staged.items():
            if part.operation in _WRITES:
                for key in values.keys() & part.payload.keys():
                    if layout_of(values[key]) != layout_of(part.payload[key]):
                        raise ValueError(
                            f"rank {client} is just writing another shape or dtype to {key!r}"
                        )

    def _answer(
        self, client: int, tag: int, operation: int, result: Any, codec: Codec | None
    ) -> None:
        body = result if codec is None else _messages.encode(result, codec, None)[0]
        reply = self._lines.replies.isend((body,), client, tag)
        if not reply.done():
            if operation == protocol.SAVE:
                self._shard.table.lend(result["values"], reply)
            elif operation in (protocol.GET, protocol.ADD):
                self._shard.table.lend(result, reply)

    def _reply(self, client: int, tag: int, reply: object) -> None:
        self._lines.replies.isend(reply, client, tag)

    def _tell(
        self, servers: Iterable[int], operation: int, payload: Any = None, option: Any = None
    ) -> None:
        for server in servers:
            if server != self._rank:
                self._lines.requests.isend(protocol.request(operation, payload, option), server)

    def _on_commit(self, client: int, tag: int, ticket: int, option: Any) -> None:
        if (client, ticket) not in self._staged:  # Another of its threads has closed the client.
            self._reply(client, tag, ("ClosedError", "the client is closed"))
            return
        operation = self._staged[client, ticket].operation
        servers, timeout, left = option
        end = None if left is None else time.monotonic() + left
        commit = Commit(client, operation, ticket, tag, servers, timeout, end)
        in_step = self._sync and operation == protocol.PUSH
        if in_step or operation in (protocol.BARRIER, protocol.JOIN):
            self._lobby.waiting[client] = commit
        else:
            self._order([commit])

    def _on_abandon(self, client: int, tag: int, ticket: int, _: None) -> None:
        if client in self._lobby.waiting:
            self._order([self._lobby.waiting.pop(client)], ("Error", "it was abandoned"))
        elif self._staged.pop((client, ticket), None) and self._rank == self._lead:
            self._tell(self._lines.servers, protocol.RUN, [(client, ticket, None)], ("Error", ""))

    def _release(self) -> None:
        if ready := self._lobby.take_ready():
            self._order(ready)
        for commit, absent in self._lobby.take_expired():
            self._order([commit], ("TimeoutError", timeout_text(commit, absent)))

    def _order(self, commits: list[Commit], failure: protocol.Failure | None = None) -> None:
        entries = [(commit.client, commit.ticket, commit.tag) for commit in commits]
        self._tell(commits[0].servers, protocol.RUN, entries, failure)
        self._run(entries, failure)

    def _run(self, entries: list[Any], failure: protocol.Failure | None) -> None:
        """Carry out staged requests, or with a `failure` discard them."""
        parts = [self._staged.pop((client, ticket), None) for client, ticket, _ in entries]
        pushes = [part.payload for part in parts if part and part.operation == protocol.PUSH]
        # If the optimizer raises, the step may be half made. That ends the server, unseen by all.
        steps = self._shard.trained().step(pushes) if pushes and not failure else None
        for (client, _, tag), part in zip(entries, parts, strict=True):
            if part is None or tag is None:
                continue
            if failure or pushes:
                self._reply(client, tag, failure or (steps,))
                continue
            try:
                result = self._shard.planners[part.operation](part.payload, part.option)()
                self._answer(client, tag, part.operation, result, part.codec)
            except Exception as error:
                self._reply(client, tag, protocol.failure_of(error))

    def _drop(self, client: int) -> None:
        if client in self._lobby.clients:
            self._lobby.clients.remove(client)
            # Its commit may still be on the way from the lead, so only the lead can decide this.
            if self._rank == self._lead:
                if commit := self._lobby.waiting.pop(client, None):
                    self._order([commit], ("ClosedError", "the client is closed"))
                self._tell(self._lines.servers, protocol.FORGET, client)
                self._forget(client)

    def _forget(self, client: int) -> None:
        self._forgotten.add(client)
        self._staged = {place: part for place, part in self._staged.items() if place[0] != client}

    def _lose_lead(self) -> None:
        self._follows = False
        for client in range(self._lines.requests.size):
            self._forget(client)


def _tag_of(request: Request[Any]) -> int:
    status = request.status
    assert status is not None
    return status.tag
