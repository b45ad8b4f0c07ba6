"""Learning that requests have finished, without a thread or a polling loop for each."""

import contextlib
import functools
import itertools
import select
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire._base.deadline import Deadline
from tensorwire._base.errors import ClosedError
from tensorwire._core import Notifier, Request, foreign_wait

_FORK_CHECK_SECONDS = 1.0
_tokens = itertools.count()


class Watcher:
    """Callbacks for requests. Its descriptor is readable when `run_callbacks` has some to run."""

    def __init__(self) -> None:
        self._notifier = Notifier()
        self._watched: dict[int, tuple[Request[Any], Callable[[], object]]] = {}
        self._may_have_missed = False

    def fileno(self) -> int:
        return self._notifier.fileno()

    def requests(self) -> list[Request[Any]]:
        """Those whose callbacks have not returned."""
        return [request for request, _ in [*self._watched.values()]]

    def load(self) -> int:
        return len(self._watched)

    def watch(self, request: Request[Any], callback: Callable[[], object]) -> int:
        """If an interrupt ends `callback`, or comes just after it, it is run again."""
        token = next(_tokens)
        try:
            self._watched[token] = (request, callback)
            request._watch(self._notifier, token)
        except BaseException:
            self.unwatch(request, token)
            raise
        return token

    def unwatch(self, request: Request[Any], token: int) -> None:
        if self._watched.pop(token, None) is not None:
            request._unwatch(token)

    def unwatch_all(self) -> None:
        for token, (request, _) in [*self._watched.items()]:
            self.unwatch(request, token)

    def wait(self, seconds: float | None = None) -> None:
        poller = select.poll()
        poller.register(self, select.POLLIN)
        poller.poll(None if seconds is None else min(seconds, 3600) * 1000)

    def run_callbacks(self) -> None:
        try:
            self._run_finished()
        except BaseException:
            # An interrupt or a shortage has dropped tokens, so next time ask the requests.
            self._may_have_missed = True
            self._notifier.post(next(_tokens))
            raise

    def _run_finished(self) -> None:
        tokens = self._notifier.take()
        if self._may_have_missed:
            tokens = [token for token, (one, _) in [*self._watched.items()] if one.done()]
            self._may_have_missed = False
        for token in tokens:
            self._run(token)

    def _run(self, token: int) -> None:
        if (watched := self._watched.get(token)) is not None:
            watched[1]()
            self._watched.pop(token, None)


def _wait_with(
    watcher: Watcher, requests: Sequence[Request[Any]], for_any: bool, deadline: Deadline
) -> bool:
    finished: list[Request[Any]] = []
    for request in requests:
        watcher.watch(request, functools.partial(finished.append, request))
    left = len(requests)
    while True:
        seconds = deadline.left()
        watcher.wait(_FORK_CHECK_SECONDS if seconds is None else min(seconds, _FORK_CHECK_SECONDS))
        # This raises in a child that a handler forked, before it takes the parent's wake-up.
        requests[0]._failed()
        watcher.run_callbacks()
        while finished:
            left -= 1
            if finished.pop()._failed() or for_any or left == 0:
                return True
        if deadline.has_passed():
            return False


def wait_across(requests: Sequence[Request[Any]], for_any: bool, seconds: float | None) -> bool:
    """`wait_all` or `wait_any` over several communicators. False if the time ran out."""
    deadline = Deadline(seconds)
    watcher = Watcher()
    counted = foreign_wait(requests, 0, False)
    try:
        return _wait_with(watcher, requests, for_any, deadline)
    finally:
        counted.end()
        with contextlib.suppress(ClosedError):  # A forked child has no watches to end.
            watcher.unwatch_all()
