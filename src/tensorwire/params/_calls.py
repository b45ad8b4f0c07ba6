"""A client's side of the protocol: calls to one server or several."""

import contextlib
import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import DEFAULT, Deadline, Path, Timeout, path_text, without_building
from tensorwire.params import _protocol as protocol
from tensorwire.params._objects import built, has_plain

# The lead ends a wait for other clients, since only it knows whom to name and whether it is too
# late to withdraw. This is how long its answer may take.
_GRACE_SECONDS = 5.0
_FIRST_OFFER_SECONDS = 0.1


class Calls:
    """Every call has tags of its own, and one that does not end well is abandoned.

    That is tried twice, since the interrupt may land in the abandoning of a call that had failed.
    """

    def __init__(self, groups: protocol.Groups) -> None:
        self._requests, self._replies = groups.requests, groups.replies
        self._lead = groups.servers[0]
        self.timeout = groups.requests.timeout
        self.ids = itertools.count(1, 2)
        self._waiting, self._writing = lowlevel.new_lock(), lowlevel.new_lock()
        self._abandoned: dict[int, deque[tuple[tw.Request[Any], int]]] = {}
        """By server, the receipts and ids of calls whose replies may lie around."""
        self._listing = lowlevel.new_rlock()  # A signal's handler may use the client too.
        self.closed = False

    def run(
        self,
        parts: Mapping[int, protocol.Request],
        timeout: Timeout | Deadline,
        outs: Mapping[int, Any] | None = None,
        call_id: int = 0,
    ) -> list[Any]:
        """`ask` or `transact`, as the parts need."""
        rank, request = next(iter(parts.items()))
        if len(parts) > 1 or request[0] == protocol.PUSH:
            return self.transact(parts, timeout, outs, call_id)
        return [self.ask(rank, request, timeout, None if outs is None else outs[rank], call_id)]

    def ask(
        self,
        server: int,
        request: protocol.Request,
        timeout: Timeout | Deadline,
        out: Any = None,
        call_id: int = 0,
    ) -> Any:
        """Have one server carry out a request. With `out`, the result is received into that."""
        if self._abandoned:
            self._tidy()
        call_id = call_id or next(self.ids)
        deadline = None if timeout is DEFAULT else self._deadline(timeout)
        try:
            self._send(request, server, call_id, deadline.left() if deadline else self.timeout)
            reply = self._receive(server, call_id, deadline.left() if deadline else DEFAULT, out)
        except BaseException:
            try:
                self._abandon([server], call_id, False)
            except BaseException:
                self._abandon([server], call_id, False)
                raise
            raise
        if len(reply) == 1:
            return reply[0]
        raise protocol.error_of(reply, self._lead)

    def transact(
        self,
        parts: Mapping[int, protocol.Request],
        timeout: Timeout | Deadline,
        outs: Mapping[int, Any] | None = None,
        call_id: int = 0,
    ) -> list[Any]:
        """Have all these servers carry out their parts, or none. The lead must be the first."""
        if self._abandoned:
            self._tidy()
        deadline, operation = self._deadline(timeout), parts[self._lead][0]
        grace = 0.0
        turn: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if operation in protocol.MAY_WAIT:  # A client has one pending commit.
            grace, turn = _GRACE_SECONDS, deadline.holding(self._waiting, "the client")
        elif operation in protocol.WRITES:  # Or one thread's shapes would be refused for another's.
            turn = deadline.holding(self._writing, "the client")
        with turn:
            call_id, committed = call_id or next(self.ids), False
            try:
                for server, part in parts.items():
                    preparing = protocol.request(protocol.PREPARE, part)
                    self._send(preparing, server, call_id, deadline.left())
                for server in parts:
                    self._result(self._receive(server, call_id, deadline.left(grace)))
                terms = [*parts], deadline.seconds, deadline.left()
                commit, committed = protocol.request(protocol.COMMIT, call_id, terms), True
                self._send(commit, self._lead, call_id + 1, deadline.left(grace))
                results = []
                for server in parts:
                    out = None if outs is None else outs[server]
                    reply = self._receive(server, call_id + 1, deadline.left(grace), out)
                    results.append(self._result(reply))
                return results
            except BaseException:
                try:
                    self._abandon(parts, call_id, committed)
                except BaseException:
                    self._abandon(parts, call_id, committed)
                    raise
                raise

    def _result(self, reply: Any) -> Any:
        if len(reply) == 1:
            return reply[0]
        raise protocol.error_of(reply, self._lead)

    def _deadline(self, timeout: Timeout | Deadline) -> Deadline:
        return timeout if isinstance(timeout, Deadline) else Deadline(timeout, self.timeout)

    def _send(self, request: protocol.Request, server: int, tag: int, left: float | None) -> None:
        """A server with no memory for a request cannot get it out of the way, and only says so.

        So one that is not taken is withdrawn now and then, to look for such a refusal.
        """
        if self.closed:
            raise tw.ClosedError("the client is closed")
        seconds = _FIRST_OFFER_SECONDS
        while True:
            if left is not None and left < seconds:
                seconds = left
            try:
                return self._requests.send(request, server, tag, timeout=seconds)
            except tw.Error as error:
                timed_out = isinstance(error, tw.TimeoutError)
                if timed_out and self._replies.probe(server, tag):
                    refusal = self._receive(server, tag, DEFAULT)
                    raise protocol.error_of(refusal, self._lead) from None
                if not timed_out or seconds == left:
                    raise self._explained(error, server, "The request had no effect.") from None
            except (TypeError, ValueError) as error:
                raise _without_envelope(error, _path_to_value(request)) from None
            left = None if left is None else left - seconds
            seconds *= 2

    def _receive(self, server: int, tag: int, timeout: Timeout, out: Any = None) -> Any:
        try:
            if out is not None:
                return self._fill(out, server, tag, timeout)
            try:
                return self._replies.recv(server, tag, timeout=timeout)
            except tw.MismatchError:  # A class refuses its part, and the reply is still there.
                (parts,) = without_building(self._replies.recv, server, tag, timeout=timeout)
            return (built_or_attached(parts),)
        except tw.MismatchError:
            raise
        except tw.Error as error:
            outlook = "The request may yet be carried out, as a whole."
            raise self._explained(error, server, outlook) from None
        except MemoryError:
            raise MemoryError(
                f"rank {self._requests.rank} has no memory for the answer of the parameter server "
                f"at rank {server}. The request may have been carried out, as a whole."
            ) from None

    def _fill(self, out: Any, server: int, tag: int, timeout: Timeout) -> Any:
        try:
            status = self._replies.recv_into((out,), server, tag, timeout=timeout)
        except (TypeError, ValueError) as error:
            raise _without_envelope(error, (0,)) from None
        except tw.MismatchError as error:
            reply = without_building(self._replies.recv, server, tag, timeout=timeout)
            if len(reply) == 1:
                raise misfit(error, error.path[1:]) from None
            return reply
        if type(out) is dict and (keys := [key for key in out if has_plain(out[key])]):
            (parts,) = without_building(getattr, status, "value")
            return (out | built_or_attached({key: parts[key] for key in keys}),)
        return (out,)

    def _abandon(self, servers: Iterable[int], call_id: int, committed: bool) -> None:
        if self.closed:
            return
        with contextlib.suppress(tw.ClosedError):
            for server in servers:
                tag = next(self.ids)
                request = protocol.request(protocol.ABANDON, call_id, (committed, tag))
                self._requests.isend(request, server)
                receipt = self._replies.irecv(server, tag)
                with self._listing:
                    self._abandoned.setdefault(server, deque()).append((receipt, call_id))

    def _tidy(self) -> None:
        """Drop the replies to abandoned calls. Once the receipt is here, no more can come."""
        with self._listing, contextlib.suppress(tw.ClosedError):
            self._drop_replies()

    def _drop_replies(self) -> None:
        for server, calls in [*self._abandoned.items()]:
            while calls and calls[0][0].done():
                for tag in (calls[0][1], calls[0][1] + 1):
                    while self._replies.probe(server, tag):
                        if lowlevel.has_failed(self._replies.irecv(server, tag)):
                            break
                calls.popleft()
            if not calls:
                self._abandoned.pop(server, None)

    def _explained(self, error: Exception, server: int, outlook: str) -> Exception:
        where = f"the parameter server at rank {server}"
        if isinstance(error, tw.TimeoutError):
            rank = self._requests.rank
            return tw.TimeoutError(f"rank {rank} timed out waiting for {where}. {outlook}")
        if isinstance(error, tw.PeerLostError):
            return tw.PeerLostError(f"{where} has ended or was lost", server)
        return tw.ClosedError("the client is closed, or the server on its own rank has failed")


def built_or_attached(parts: Any) -> Any:
    """The reply is gone, and may have held the only copy of a value that was swapped out."""
    try:
        return built(parts)
    except tw.MismatchError as error:
        vars(error)["value"] = parts
        error.args = (
            f"{error}. The call was carried out, and the answer's parts are this error's .value. "
            "Inside `with tw.as_unregistered():` a call returns such parts.",
        )
        raise


def _path_to_value(request: protocol.Request) -> Path:
    if request[0] == protocol.PREPARE:
        return 1, *_path_to_value(request[1])
    return (1,) if request[3] == protocol.PLAIN else (1, 0)


def _without_envelope(error: Exception, envelope: Path) -> Exception:
    """The path to a bad leaf should start at the caller's own value."""
    path = getattr(error, "path", ())
    if path[: len(envelope)] == envelope:
        error.args = (str(error).replace(path_text(envelope), "", 1),)
        vars(error)["path"] = path[len(envelope) :]
    return error


def misfit(error: tw.MismatchError, path: Path) -> tw.MismatchError:
    """Both sides of a mismatch, without the words about a message that is no longer waiting."""
    sent, expected = error.sent, error.expected
    if sent and expected:
        text = f"{path_text(path)} the value is {sent}, but the buffer is {expected}"
    else:
        has, lacks = ("value", "buffer") if sent else ("buffer", "value")
        text = f"{path_text(path[:-1])} the {has} has the key {path[-1]!r}, which the {lacks} lacks"
    if inside := re.search(r": (in the type '.*?'), ", str(error)):
        text += f", {inside[1]}"
    return tw.MismatchError(f"out does not fit: {text.lstrip()}", None, path, sent, expected)
