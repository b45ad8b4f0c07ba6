"""Taking turns at a channel's end or a merge, for callers that may block and those that may not.

A call is a function of a deadline. Given one, it blocks. Given None it is an *attempt*, which
raises `Pending` where it would have blocked. Its caller sleeps elsewhere, holding nothing, and then
attempts it again from the start. So a cancel can only ever land where nothing has happened.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from itertools import repeat, starmap
from typing import Any, TypeVar

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import Deadline, Notifier, begin_step

_Result = TypeVar("_Result")

EVERY_TOKEN = 0
"""Posted to a notifier after an interrupt or a shortage has dropped some of its tokens."""
tokens = itertools.count(EVERY_TOKEN + 1)


class Pending(BaseException):
    """An attempt must wait: for a request, for a notifier, or with None for the gate."""

    def __init__(self, cause: "tw.Request[Any] | Notifier | None") -> None:
        self.cause = cause


class _Alarm:
    """Each item that is taken from `ringing` wakes the sleepers and forgets them.

    That runs no Python, so it can be a part of a call's last step.
    """

    def __init__(self) -> None:
        self.sleepers: dict[int, Callable[[], None]] = {}
        rounds = map(map, repeat(operator.call), repeat(self.sleepers.values()))
        self.ringing = zip(map(any, rounds), starmap(self.sleepers.clear, repeat(())), strict=False)


class Gate:
    """A lock that can be waited for through a notifier."""

    def __init__(self, name: str) -> None:
        self.changes = 0
        self._name = name
        self._lock = lowlevel.new_lock()
        self._released, self._changed = _Alarm(), _Alarm()

    def call(
        self, function: Callable[[Deadline | None], _Result], deadline: Deadline | None
    ) -> _Result:
        """Run it under the lock. Its last step goes on in the caller."""
        release = starmap(self._lock.release, ((),))
        if not begin_step(self._lock.acquire, False):
            if deadline is None:
                raise Pending(None)
            deadline.acquire(self._lock, self._name)
        try:
            return function(deadline)
        finally:
            [_] = release
            if self._released.sleepers:
                for _ in self._released.ringing:
                    break

    def note_change(self) -> None:
        """Wake every sleeper, since what it waits for may no longer matter."""
        self.changes += 1
        next(self._changed.ringing)

    def watch(
        self, cause: "tw.Request[Any] | Notifier | None", seen: int, notifier: Notifier, token: int
    ) -> object:
        """Post the token when an attempt is worth repeating, unless the result is dropped first.

        `seen` is `changes` from before the attempt. The caller watches a notifier's descriptor.
        """
        undo: list[tuple[Any, ...]] = []
        watching = lowlevel.when_dropped(starmap(operator.call, undo))
        post = functools.partial(notifier.post, token)
        for alarm in [self._changed] if cause is not None else [self._changed, self._released]:
            undo.append((alarm.sleepers.pop, token, None))
            alarm.sleepers[token] = post
        if isinstance(cause, tw.Request):
            undo.append((lowlevel.unwatch, cause, token))
            lowlevel.watch(cause, notifier, token)
        if self.changes != seen or (cause is None and not self._lock.locked()):
            post()
        return watching
