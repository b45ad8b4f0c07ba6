"""Sending encoded updates, so that error feedback moves on exactly when the servers do."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorwire as tw
from tensorwire.lowlevel import Deadline, Timeout, new_lock
from tensorwire.params import _protocol as protocol
from tensorwire.params._calls import Calls

Encode: TypeAlias = Callable[[Any], tuple[Any, Callable[[], None]]]


class _Update(NamedTuple):
    ticket: int
    servers: set[int]
    accepts: list[Callable[[], None]]


class Feedback:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._turn = new_lock()  # Two threads must not both send what was held back.
        self._in_doubt: dict[int, _Update] = {}
        """Updates that raised, by the server that knows whether they were applied."""

    def update(
        self,
        operation: int,
        shares: Mapping[int, Any],
        option: Any,
        encode: Encode,
        feeds_back: bool,
        timeout: Timeout,
    ) -> list[Any]:
        if not feeds_back:
            parts = {
                rank: (operation, encode(share)[0], option, protocol.ENCODED, None)
                for rank, share in shares.items()
            }
            return self._calls.run(parts, timeout)
        deadline = Deadline(timeout, self._calls.timeout)
        with deadline.holding(self._turn, "the client"):
            self._settle(shares, deadline)
            update, parts = _Update(next(self._calls.tickets), set(shares), []), {}
            for rank, share in shares.items():
                message, accept = encode(share)
                parts[rank] = operation, message, option, protocol.FED_BACK, None
                update.accepts.append(accept)
            decider = next(iter(parts))
            self._in_doubt[decider] = update
            results = self._calls.run(parts, deadline, ticket=update.ticket)
            self._conclude(decider, applied=True)
            return results

    def _settle(self, servers: Iterable[int], deadline: Deadline) -> None:
        for decider, update in [*self._in_doubt.items()]:
            if not update.servers.isdisjoint(servers):
                question, applied = protocol.request(protocol.OUTCOME, update.ticket), False
                with contextlib.suppress(tw.PeerLostError):
                    applied = self._calls.ask(decider, question, deadline)
                self._conclude(decider, applied)

    def _conclude(self, decider: int, applied: bool) -> None:
        if applied:
            for accept in self._in_doubt[decider].accepts:
                accept()
        del self._in_doubt[decider]
