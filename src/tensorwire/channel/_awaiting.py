"""Repeating an attempt under asyncio, with no thread and no polling."""

import collections
import sys
import time
import types
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import tensorwire as tw
from tensorwire.channel._gate import EVERY_TOKEN, Gate, Pending, tokens
from tensorwire.lowlevel import Deadline, Notifier, unwatch, watch

if TYPE_CHECKING:
    import asyncio

_Result = TypeVar("_Result")

# A task whose values are always ready would otherwise keep the loop to itself.
_LONGEST_RUN_SECONDS = 0.001


def _running_loop() -> "asyncio.AbstractEventLoop":
    # Importing asyncio would slow the start of every program that does not use it.
    if (module := sys.modules.get("asyncio")) is None:
        raise RuntimeError("a channel or a merge can be awaited only under asyncio")
    loop: asyncio.AbstractEventLoop = module.get_running_loop()
    return loop


@types.coroutine
def _next_round() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`."""
    yield


class _Sleepers:
    """The tasks of one event loop, by their tokens."""

    def __init__(self) -> None:
        self.notifier = Notifier()
        # Only the first of a gate's line watches what holds it up. So calls take effect in the
        # order in which they began, and a value wakes two tasks at most.
        self.lines: dict[Gate, collections.OrderedDict[int, None]] = {}
        self.run_ends = 0.0
        self._futures: dict[int, asyncio.Future[None]] = {}

    def wake_the_notified(self) -> None:
        try:
            posted = self.notifier.take()
            [*_] = map(self._wake, [*self._futures] if EVERY_TOKEN in posted else posted)
        except BaseException:
            self.notifier.post(EVERY_TOKEN)
            raise

    async def wait_in_line(
        self, gate: Gate, deadline: Deadline, held_up: tuple[Any, int] | None = None
    ) -> None:
        """From the back, or from the front with the cause and the changes that an attempt saw."""
        token, line = next(tokens), self.lines.setdefault(gate, collections.OrderedDict())
        try:
            line[token] = None
            if held_up is not None:
                line.move_to_end(token, last=False)
                await self._sleep_at(gate, *held_up, token, deadline)
            elif len(line) == 1:
                await _next_round()
            else:
                await self._sleep_until_first(line, token, deadline)
        finally:
            line.pop(token, None)
            if line:
                self._wake(next(iter(line)))
            else:
                self.lines.pop(gate, None)
        self.run_ends = time.monotonic() + _LONGEST_RUN_SECONDS

    async def sleep(self, token: int, deadline: Deadline) -> None:
        loop, left, timer = _running_loop(), deadline.left(), None
        try:
            future = self._futures[token] = loop.create_future()
            if left is not None:
                timer = loop.call_later(left, self._wake, token)
            await future
        finally:
            self._futures.pop(token, None)
            if timer is not None:
                timer.cancel()

    async def _sleep_until_first(self, line: Iterable[int], token: int, deadline: Deadline) -> None:
        while next(iter(line)) != token and not deadline.has_passed():
            await self.sleep(token, deadline)

    async def _sleep_at(
        self, gate: Gate, cause: Any, seen: int, token: int, deadline: Deadline
    ) -> None:
        loop = _running_loop()
        watching = gate.watch(cause, seen, self.notifier, token)
        try:
            if isinstance(cause, Notifier):
                loop.add_reader(cause.fileno(), self._wake, token)
            await self.sleep(token, deadline)
        finally:
            del watching  # Now, and not when a traceback is freed.
            if isinstance(cause, Notifier):
                loop.remove_reader(cause.fileno())

    def _wake(self, token: int) -> None:
        future = self._futures.get(token)
        if future is not None and not future.done() and not future.get_loop().is_closed():
            future.set_result(None)


_of_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers]"
_of_loop = weakref.WeakKeyDictionary()


def _sleepers() -> _Sleepers:
    loop = _running_loop()
    sleepers = _of_loop.get(loop)
    if sleepers is None:
        sleepers = _Sleepers()
        loop.add_reader(sleepers.notifier.fileno(), sleepers.wake_the_notified)
        _of_loop[loop] = sleepers
    return sleepers


async def call(
    gate: Gate, function: Callable[[Deadline | None], _Result], deadline: Deadline
) -> _Result:
    """`gate.call` for a task. Nothing runs between the attempt that succeeds and the caller."""
    sleepers = _sleepers()
    if sleepers.lines.get(gate) or time.monotonic() > sleepers.run_ends:
        await sleepers.wait_in_line(gate, deadline)
    while not deadline.has_passed():
        seen = gate.changes
        try:
            return gate.call(function, None)
        except Pending as pending:
            held_up = pending.cause, seen
        await sleepers.wait_in_line(gate, deadline, held_up)
    # With no time left it does not block, and it words its own timeout.
    return gate.call(function, deadline)


async def outlasts(request: tw.Request[None], deadline: Deadline) -> bool:
    """Whether the time ran out first. Unlike awaiting the request, a cancel leaves it running."""
    while not request.done():
        if deadline.has_passed():
            return True
        sleepers, token = _sleepers(), next(tokens)
        try:
            watch(request, sleepers.notifier, token)
            await sleepers.sleep(token, deadline)
        finally:
            unwatch(request, token)
    return False
