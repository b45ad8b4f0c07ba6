"""A small coroutine loop, so that one thread can hold many conversations.

asyncio does not serve here: `tw.init` must work inside a running asyncio loop (a notebook), and
importing asyncio takes longer than a whole join.
"""

import contextlib
import heapq
import itertools
import math
import select
import socket
import time
import types
from collections import deque
from collections.abc import Coroutine, Generator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

T = TypeVar("T")

READ, WRITE = select.POLLIN, select.POLLOUT
_LONGEST_POLL_S = 3600.0


class DeadlineError(Exception):
    """`Loop.run` reached its deadline."""


@dataclass(eq=False)
class _Wait:
    """What a task sleeps on. With neither a descriptor nor a deadline, only a `Flag` wakes it."""

    descriptor: int = -1
    event: int = 0
    deadline: float = math.inf
    task: "Task | None" = None


@dataclass(eq=False)
class Task:
    loop: "Loop"
    coroutine: Coroutine[_Wait, bool | None, Any]
    wait: _Wait | None = None
    result: Any = None

    def cancel(self) -> None:
        """End the task now, running its `finally` blocks. A task does not cancel itself."""
        self.loop.forget(self)
        self.coroutine.close()


@types.coroutine
def _suspend(wait: _Wait) -> Generator[_Wait, bool, bool]:
    return (yield wait)


async def ready(sock: socket.socket, event: int, deadline: float = math.inf) -> None:
    if not await _suspend(_Wait(sock.fileno(), event, deadline)):
        raise TimeoutError("no answer")


async def sleep(seconds: float) -> None:
    await _suspend(_Wait(deadline=time.monotonic() + seconds))


class Flag:
    """Tells tasks that something they wait for may have changed."""

    def __init__(self) -> None:
        self._waits: list[_Wait] = []

    async def wait(self, seconds: float = math.inf) -> None:
        self._waits = [wait for wait in self._waits if wait.task]
        self._waits.append(_Wait(deadline=time.monotonic() + seconds))
        await _suspend(self._waits[-1])

    def notify(self) -> None:
        for wait in self._waits:
            if wait.task:
                wait.task.loop.wake(wait, True)


class Loop:
    """Runs tasks until the main one returns. An exception in any task ends them all."""

    def __init__(self) -> None:
        self._tasks: set[Task] = set()
        self._runnable: deque[tuple[Task, bool | None]] = deque()
        self._poll = select.poll()
        self._watched: dict[int, set[_Wait]] = {}
        self._timers: list[tuple[float, int, _Wait]] = []
        self._serial = itertools.count()

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> Task:
        task = Task(self, coroutine)
        self._tasks.add(task)
        self._runnable.append((task, None))
        return task

    def run(self, coroutine: Coroutine[Any, Any, T], deadline: float = math.inf) -> T:
        main = self.spawn(coroutine)
        try:
            return cast(T, self._run_until_done(main, deadline))
        finally:
            while self._tasks:
                self._tasks.pop().cancel()

    def _run_until_done(self, main: Task, deadline: float) -> object:
        while True:
            while self._runnable:
                self._step(*self._runnable.popleft())
                if main not in self._tasks:
                    return main.result
            if time.monotonic() >= deadline:
                raise DeadlineError
            self._block(deadline)

    def wake(self, wait: _Wait, happened: bool) -> None:
        if wait.task:
            self._runnable.append((wait.task, happened))
            self._disarm(wait)

    def forget(self, task: Task) -> None:
        self._tasks.discard(task)
        if task.wait and task.wait.task:
            self._disarm(task.wait)

    def _step(self, task: Task, value: bool | None) -> None:
        if task not in self._tasks:
            return
        try:
            wait = task.wait = task.coroutine.send(value)
        except StopIteration as stop:
            task.result = stop.value
            self._tasks.discard(task)
            return
        wait.task = task
        if wait.descriptor >= 0:
            self._watched.setdefault(wait.descriptor, set()).add(wait)
            self._watch(wait.descriptor)
        if wait.deadline < math.inf:
            heapq.heappush(self._timers, (wait.deadline, next(self._serial), wait))

    def _disarm(self, wait: _Wait) -> None:
        wait.task = None
        if wait in self._watched.get(wait.descriptor, ()):
            self._watched[wait.descriptor].remove(wait)
            self._watch(wait.descriptor)

    def _watch(self, descriptor: int) -> None:
        if events := sum({wait.event for wait in self._watched[descriptor]}):
            self._poll.register(descriptor, events)
        else:
            del self._watched[descriptor]
            with contextlib.suppress(KeyError):  # Ctrl-C came before it was registered.
                self._poll.unregister(descriptor)

    def _block(self, deadline: float) -> None:
        if self._timers:
            deadline = min(deadline, self._timers[0][0])
        seconds = min(max(deadline - time.monotonic(), 0), _LONGEST_POLL_S)
        for descriptor, events in self._poll.poll(seconds * 1000):
            for wait in list(self._watched[descriptor]):
                if events & (wait.event | ~(READ | WRITE)):
                    self.wake(wait, True)
        now = time.monotonic()
        while self._timers and (self._timers[0][0] <= now or not self._timers[0][2].task):
            self.wake(heapq.heappop(self._timers)[2], False)
