"""The staging thread. Jobs take turns, so that one that waits for a stream holds up no other."""

import enum
import itertools
import math
import select
import time
from collections.abc import Callable, Generator, Iterable

from tensorwire._base import errors, lifetime, threads
from tensorwire._core import Notifier, Staged

_SHORTEST_NAP, _LONGEST_NAP = 20e-6, 1e-3
_EXIT_SECONDS = 10
_SHORTAGE_SECONDS = 10  # A task whose copies still find no memory after so long fails.


class Wait(enum.Enum):
    """What a job yields."""

    TURN = enum.auto()  # It has made progress, and can go on.
    GPU = enum.auto()  # Only asking again tells when an event has passed.
    ENGINE = enum.auto()  # Its operation wakes it.
    OTHER_JOB = enum.auto()  # It is asked again whenever any other has been.


Job = Generator[Wait, None, None]


class Task:
    """Does `work`, or `wind_down` if that fails, and then calls `end` with the error or None.

    Each of the three is called again after a `MemoryError`, and must go on where it was: a passing
    shortage must not break off a send that has committed.
    """

    def __init__(
        self,
        work: Callable[[], Job],
        wind_down: Callable[[], Iterable[Wait]],
        end: Callable[[Exception | None], None],
    ) -> None:
        self._work, self._wind_down, self._end = work, wind_down, end
        self._steps: Job | None = None
        self._error: Exception | None = None
        self._short_since = self._short_at = -math.inf

    def step(self) -> Wait | None:
        """None once it has ended."""
        try:
            if self._steps is None:
                self._steps = self._run()
            return next(self._steps, None)
        except MemoryError as error:
            self._steps, now = None, time.monotonic()
            if now - self._short_at > _SHORTAGE_SECONDS / 2:  # The last shortage had passed.
                self._short_since = now
            self._short_at = now
            if self._error is None and now - self._short_since > _SHORTAGE_SECONDS:
                self._error = error
            return Wait.GPU

    def _run(self) -> Job:
        try:
            if self._error is None:
                yield from self._work()
        except MemoryError:
            raise
        except Exception as error:
            self._error = error
        yield from self._wind_down()
        self._end(self._error)


class _Worker:
    def __init__(self) -> None:
        self._notifier = Notifier()
        self._poller = select.poll()
        self._poller.register(self._notifier, select.POLLIN)
        self._tokens = itertools.count()
        self._tasks: dict[int, Task] = {}
        self._due: list[int] | None = []  # None if that was lost, so that all are.
        self._moved_at = 0.0
        self._stopping = False
        self._thread = threads.Daemon("tensorwire-staging", self._serve)
        self._thread.start()

    def submit(self, task: Task, woken_by: Staged | None) -> None:
        if self._stopping:
            raise errors.ClosedError("cannot copy to or from a GPU: the process is exiting")
        token = next(self._tokens)
        if woken_by is None:
            self._tasks[token] = task
            self._notifier.post(token)
        else:
            woken_by.watch(self._notifier, token)
            self._tasks[token] = task

    def stop(self) -> None:
        """A daemon thread that is inside torch's C++ when Python ends aborts the process."""
        self._stopping = True
        self._notifier.post(next(self._tokens))
        self._thread.join(_EXIT_SECONDS)

    def _serve(self) -> None:
        while not self._stopping:
            try:
                self._take_turns()
            except MemoryError:
                self._due = None
                time.sleep(_LONGEST_NAP)

    def _take_turns(self) -> None:
        woken = self._notifier.take()
        due = [*self._tasks] if self._due is None else self._due
        waits = {token: self._step(token) for token in dict.fromkeys(due + woken)}
        self._due = [token for token, wait in waits.items() if wait not in (Wait.ENGINE, None)]
        if woken or Wait.TURN in waits.values() or None in waits.values():
            self._moved_at = time.monotonic()
        elif Wait.GPU in waits.values():
            idle = time.monotonic() - self._moved_at
            time.sleep(min(max(idle / 8, _SHORTEST_NAP), _LONGEST_NAP))
        elif not self._stopping:
            self._poller.poll()

    def _step(self, token: int) -> Wait | None:
        task = self._tasks.get(token)
        wait = None if task is None else task.step()
        if wait is None:
            self._tasks.pop(token, None)
        return wait


_worker = threads.OnePerProcess(_Worker)


def submit(task: Task, woken_by: Staged | None = None) -> None:
    """Run `task` on the staging thread: at once, or from when its operation starts."""
    _worker.get().submit(task, woken_by)


def run(
    make_job: Callable[[Callable[[], bool]], Job],
    seconds: float | None,
    wind_down: Callable[[], Iterable[Wait]] = tuple,
) -> bool:
    """Run a job and wait for it. False if the time ran out.

    `make_job` is given a function that tells whether the caller has stopped waiting.
    """
    ended, is_abandoned = threads.Bell(), False
    error: Exception | None = None

    def end(outcome: Exception | None) -> None:
        nonlocal error
        error = outcome
        ended.ring()

    try:
        submit(Task(lambda: make_job(lambda: is_abandoned), wind_down, end))
        if not ended.wait(seconds):
            return False
    finally:
        is_abandoned = True
    if error is not None:
        raise error
    return True


def _stop() -> None:
    if _worker.started is not None:
        _worker.started.stop()


lifetime.after_closing_at_exit(_stop)
