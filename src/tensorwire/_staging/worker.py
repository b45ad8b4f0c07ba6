"""The staging thread. Jobs take turns, so that one that waits for a stream holds up no other."""

import enum
import itertools
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future

from tensorwire import _errors, _lifetime
from tensorwire._core import Notifier, Staged

_SHORTEST_NAP, _LONGEST_NAP = 20e-6, 1e-3
_EXIT_SECONDS = 10


class Wait(enum.Enum):
    """What a job yields."""

    TURN = enum.auto()  # It has made progress, and can go on.
    GPU = enum.auto()  # Only asking again tells when an event has passed.
    ENGINE = enum.auto()  # Its operation wakes it.


Job = Generator[Wait, None, None]


class _Worker:
    def __init__(self) -> None:
        self._notifier = Notifier()
        self._tokens = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="tensorwire-staging", daemon=True)
        self._thread.start()

    def submit(self, job: Job, woken_by: Staged | None) -> None:
        if self._stopping:
            raise _errors.ClosedError("cannot copy to or from a GPU: the process is exiting")
        token = next(self._tokens)
        if woken_by is None:
            self._jobs[token] = job
            self._notifier.post(token)
        else:
            woken_by.watch(self._notifier, token)
            self._jobs[token] = job

    def stop(self) -> None:
        """A daemon thread that is inside torch's C++ when Python ends aborts the process."""
        self._stopping = True
        self._notifier.post(next(self._tokens))
        self._thread.join(_EXIT_SECONDS)

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._notifier, select.POLLIN)
        due: list[int] = []
        moved_at = 0.0
        while not self._stopping:
            woken = self._notifier.take()
            waits = {token: self._step(token) for token in dict.fromkeys(due + woken)}
            due = [token for token, wait in waits.items() if wait is not Wait.ENGINE]
            if woken or Wait.TURN in waits.values():
                moved_at = time.monotonic()
            elif due:
                idle = time.monotonic() - moved_at
                time.sleep(min(max(idle / 8, _SHORTEST_NAP), _LONGEST_NAP))
            else:
                poller.poll()

    def _step(self, token: int) -> Wait:
        try:
            return next(self._jobs[token]) if token in self._jobs else Wait.ENGINE
        except StopIteration:
            pass
        except Exception:  # One faulty job must not strand the others.
            sys.excepthook(*sys.exc_info())
        del self._jobs[token]
        return Wait.ENGINE


_starting = threading.Lock()
_workers: list[_Worker] = []  # This process's, once it has needed one.


def submit(job: Job, woken_by: Staged | None = None) -> None:
    """Run `job` on the staging thread: at once, or from when its operation starts."""
    with _starting:
        if not _workers:
            _workers.append(_Worker())
    _workers[0].submit(job, woken_by)


def run(make_job: Callable[[Callable[[], bool]], Job], seconds: float | None) -> bool:
    """Run a job and wait for it. False if the time ran out.

    `make_job` is given a function that tells whether the caller has stopped waiting.
    """
    outcome: Future[None] = Future()
    abandoned = threading.Event()

    def reporting() -> Job:
        try:
            yield from make_job(abandoned.is_set)
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    try:
        submit(reporting())
        error = outcome.exception(seconds)
    except TimeoutError:
        return False
    finally:
        abandoned.set()
    if error is not None:
        raise error
    return True


def _stop() -> None:
    for worker in _workers:
        worker.stop()


def _forget() -> None:
    global _starting
    _starting = threading.Lock()
    _workers.clear()


_lifetime.after_closing_at_exit(_stop)
os.register_at_fork(after_in_child=_forget)
