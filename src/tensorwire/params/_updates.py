"""Sending updates, so that error feedback moves on exactly when the servers do."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tensorwire as tw
from tensorwire.codecs import Codec, ErrorFeedback, checked, encode
from tensorwire.lowlevel import Deadline, Timeout, new_lock
from tensorwire.params import _protocol as protocol
from tensorwire.params._calls import Calls


class _Update(NamedTuple):
    call_id: int
    servers: set[int]
    feedback: ErrorFeedback
    remainders: dict[Any, Any]


class Updates:
    def __init__(self, calls: Calls, codec: Codec | None) -> None:
        self._calls, self._codec = calls, codec
        self._lock = new_lock()  # Two threads must not both send what was held back.
        self._feedback: dict[int | str, ErrorFeedback] = {}
        """By operation, since gradients are no sums. For rows, by the key of their table."""
        self._in_doubt: dict[int, _Update] = {}
        """Updates that raised, by the server that knows whether they were applied."""

    def send(
        self,
        operation: int,
        shares: Mapping[int, Any],
        option: Any,
        codec: Codec | None,
        adds: bool,
        timeout: Timeout,
    ) -> list[Any]:
        """The client's own codec, and error feedback, serve only what `adds` to values."""
        if codec is not None:
            checked(codec)
        elif adds:
            codec = self._codec
        if codec is None:
            parts = {rank: protocol.request(operation, one, option) for rank, one in shares.items()}
            return self._calls.run(parts, timeout)
        if not (adds and codec.error_feedback):
            parts = {
                rank: (operation, encode(share, codec), option, protocol.ENCODED, None)
                for rank, share in shares.items()
            }
            return self._calls.run(parts, timeout)
        stream, rows = option[:2] if operation == protocol.PUSH_ROWS else (operation, None)
        deadline = Deadline(timeout, self._calls.timeout)
        with deadline.holding(self._lock, "the client"):
            self._settle(shares, deadline)
            feedback = self._feedback.setdefault(stream, ErrorFeedback())
            update, parts = _Update(next(self._calls.ids), set(shares), feedback, {}), {}
            for rank, share in shares.items():
                if rows is None:
                    message, remainders = feedback.encode(share, codec)
                else:
                    message, remainders = feedback.encode_rows(rows, share, codec)
                parts[rank] = operation, message, option, protocol.FED_BACK, None
                update.remainders.update(remainders)
            decider = next(iter(parts))
            self._in_doubt[decider] = update
            results = self._calls.run(parts, deadline, call_id=update.call_id)
            self._conclude(decider, applied=True)
            return results

    def _settle(self, servers: Iterable[int], deadline: Deadline) -> None:
        for decider, update in [*self._in_doubt.items()]:
            if not update.servers.isdisjoint(servers):
                question, applied = protocol.request(protocol.OUTCOME, update.call_id), False
                with contextlib.suppress(tw.PeerLostError):
                    applied = self._calls.ask(decider, question, deadline)
                self._conclude(decider, applied)

    def _conclude(self, decider: int, applied: bool) -> None:
        update = self._in_doubt[decider]
        if applied:
            update.feedback.held_back |= update.remainders
        del self._in_doubt[decider]
