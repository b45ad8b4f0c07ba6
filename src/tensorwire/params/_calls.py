"""A client's side of the protocol: one call at a time, to one server or several."""

import contextlib
import itertools
import re
import threading
from collections.abc import Mapping
from typing import Any

from tensorwire import _errors
from tensorwire._patterns.deadline import Deadline, Timeout
from tensorwire._sentinels import DEFAULT
from tensorwire.params import _protocol as protocol

# The lead ends a wait for other clients, since only it knows whom to name and whether it is too
# late to withdraw. This is how long its answer may take.
_GRACE_SECONDS = 5.0


class Calls:
    def __init__(self, lines: protocol.Lines) -> None:
        self._requests, self._replies = lines.requests, lines.replies
        self._lead = lines.servers[0]
        self._tags = itertools.count(1)
        self._turn = threading.Lock()
        self.closed = False

    def ask(self, server: int, request: protocol.Request, timeout: Timeout, out: Any = None) -> Any:
        """Have one server carry out a request. With `out`, the result is received into that."""
        tag = next(self._tags)
        if timeout is not DEFAULT:
            deadline = Deadline(timeout, None)
            self._send(request, server, tag, deadline.left())
            return self._receive(server, tag, deadline.left(), out)
        self._send(request, server, tag, timeout)
        return self._receive(server, tag, timeout, out)

    def transact(
        self,
        parts: Mapping[int, protocol.Request],
        timeout: Timeout,
        outs: Mapping[int, Any] | None = None,
    ) -> list[Any]:
        """Have all these servers carry out their parts, or none. The lead must be the first."""
        deadline = Deadline(timeout, self._requests.timeout)
        grace = _GRACE_SECONDS if parts[self._lead][0] in protocol.MAY_WAIT else 0.0
        with deadline.holding(self._turn, "the client"):
            ticket, tag = next(self._tags), next(self._tags)
            unanswered: list[tuple[int, int]] = []
            deciding = [*parts]
            try:
                for server, part in parts.items():
                    staging = protocol.request(protocol.STAGE, part)
                    self._send(staging, server, ticket, deadline.left())
                    unanswered.append((server, ticket))
                while unanswered:
                    self._receive(*unanswered.pop(0), deadline.left(grace))
                deciding = [self._lead]
                terms = [*parts], deadline.seconds, deadline.left()
                commit = protocol.request(protocol.COMMIT, ticket, terms)
                self._send(commit, self._lead, tag, deadline.left(grace))
                unanswered = [(server, tag) for server in parts]
                results = []
                while unanswered:
                    server, _ = unanswered.pop(0)
                    out = None if outs is None else outs[server]
                    results.append(self._receive(server, tag, deadline.left(grace), out))
                return results
            except BaseException:
                with contextlib.suppress(_errors.ClosedError):
                    for server in deciding:
                        self._requests.isend(protocol.request(protocol.ABANDON, ticket), server)
                for server, its_tag in unanswered:
                    self._ignore(server, its_tag)
                raise

    def _send(self, request: protocol.Request, server: int, tag: int, timeout: Timeout) -> None:
        if self.closed:
            raise _errors.ClosedError("the client is closed")
        try:
            self._requests.send(request, server, tag, timeout=timeout)
        except _errors.Error as error:
            raise self._explained(error, server, "The request had no effect.") from None
        except (TypeError, ValueError) as error:
            raise _without_envelope(error) from None

    def _receive(self, server: int, tag: int, timeout: Timeout, out: Any = None) -> Any:
        try:
            if out is None:
                reply = self._replies.recv(server, tag, timeout=timeout)
            else:
                reply = self._fill(out, server, tag, timeout)
        except _errors.MismatchError:
            raise
        except BaseException as error:
            self._ignore(server, tag)
            if isinstance(error, _errors.Error):
                outlook = "The request may yet be carried out, as a whole."
                raise self._explained(error, server, outlook) from None
            raise
        if len(reply) == 1:
            return reply[0]
        raise protocol.error_of(reply)

    def _fill(self, out: Any, server: int, tag: int, timeout: Timeout) -> Any:
        try:
            self._replies.recv_into((out,), server, tag, timeout=timeout)
        except (TypeError, ValueError) as error:
            raise _without_envelope(error) from None
        except _errors.MismatchError as error:
            reply = self._replies.recv(server, tag, timeout=timeout)
            if len(reply) == 1:
                raise misfit(error) from None
            return reply
        return (out,)

    def _ignore(self, server: int, tag: int) -> None:
        """Take a reply out of the way, whenever it comes."""
        with contextlib.suppress(_errors.ClosedError):
            self._replies.irecv(server, tag)

    def _explained(self, error: Exception, server: int, outlook: str) -> Exception:
        where = f"the parameter server at rank {server}"
        if isinstance(error, _errors.TimeoutError):
            rank = self._requests.rank
            return _errors.TimeoutError(f"rank {rank} timed out waiting for {where}. {outlook}")
        if isinstance(error, _errors.PeerLostError):
            return _errors.PeerLostError(f"{where} has ended or was lost", server)
        return _errors.ClosedError("the client is closed, or the server on its own rank has failed")


def _without_envelope(error: Exception) -> Exception:
    """The path to a bad leaf should start at the caller's own value."""
    return type(error)(re.sub(r"(?<=value)(\[1\]){1,2}|(?<=out)\[0\]", "", str(error), count=1))


def misfit(error: _errors.MismatchError) -> _errors.MismatchError:
    """Both sides of a mismatch, without the words about a message that is no longer waiting."""
    sides = re.search(
        r"tag \d+: (?:at \[0\])?(.*)\. The buffer is untouched", str(error), re.DOTALL
    )
    text = sides[1].replace("the message", "the value").strip() if sides else str(error)
    return _errors.MismatchError(f"out does not fit: {text}")
