"""Learning that requests have finished, without a thread or a polling loop for each."""

import itertools
import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tensorwire._core import Notifier, Request

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_tokens = itertools.count()


class Watcher:
    """Callbacks for requests. Its descriptor is readable when `run_callbacks` has some to run."""

    def __init__(self) -> None:
        self._notifier = Notifier()
        self._callbacks: dict[int, Callable[[], object]] = {}

    def fileno(self) -> int:
        return self._notifier.fileno()

    def watch(self, request: Request[Any], callback: Callable[[], object]) -> int:
        token = next(_tokens)
        self._callbacks[token] = callback
        request._watch(self._notifier, token)
        return token

    def unwatch(self, request: Request[Any], token: int) -> None:
        if self._callbacks.pop(token, None) is not None:
            request._unwatch(token)

    def wait(self, seconds: float | None = None) -> None:
        poller = select.poll()
        poller.register(self, select.POLLIN)
        poller.poll(None if seconds is None else min(seconds, 3600) * 1000)

    def run_callbacks(self) -> None:
        for token in self._notifier.take():
            callback = self._callbacks.pop(token, None)
            try:
                if callback is not None:
                    callback()
            except Exception:  # One faulty callback must not strand the others.
                sys.excepthook(*sys.exc_info())


_of_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Watcher]"
_of_loop = weakref.WeakKeyDictionary()


def awaiting(request: Request[T]) -> Generator[Any, None, T]:
    """`Request.__await__`."""
    import asyncio

    if not request.done():
        loop = asyncio.get_running_loop()
        watcher = _of_loop.get(loop)
        if watcher is None:
            watcher = _of_loop[loop] = Watcher()
            loop.add_reader(watcher.fileno(), watcher.run_callbacks)
        finished: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            if not finished.done():
                finished.set_result(None)

        token = watcher.watch(request, wake)
        try:
            yield from finished
        except asyncio.CancelledError:
            request.cancel()
            raise
        finally:
            watcher.unwatch(request, token)
    return request.wait()


def wait_across(requests: Sequence[Request[Any]], for_any: bool, seconds: float | None) -> bool:
    """`wait_all` or `wait_any` over several communicators. False if the time ran out."""
    deadline = None if seconds is None else time.monotonic() + seconds
    watcher = Watcher()
    finished: list[Request[Any]] = []
    tokens = [watcher.watch(one, lambda one=one: finished.append(one)) for one in requests]  # type: ignore[misc]
    try:
        left = len(requests)
        while True:
            watcher.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
            watcher.run_callbacks()
            while finished:
                left -= 1
                if finished.pop()._failed() or for_any or left == 0:
                    return True
            if deadline is not None and time.monotonic() >= deadline:
                return False
    finally:
        for request, token in zip(requests, tokens, strict=True):
            watcher.unwatch(request, token)


class _CallbackThread:
    """Started by the first callback of a process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._watcher: Watcher | None = None

    def watcher(self) -> Watcher:
        with self._lock:
            if self._watcher is None:
                self._watcher = Watcher()
                threading.Thread(
                    target=self._serve,
                    args=[self._watcher],
                    name="tensorwire-callbacks",
                    daemon=True,
                ).start()
            return self._watcher

    @staticmethod
    def _serve(watcher: Watcher) -> None:
        while True:
            watcher.wait()
            watcher.run_callbacks()


_callback_thread = _CallbackThread()
os.register_at_fork(after_in_child=_callback_thread.reset)


def call_when_done(request: Request[Any], callback: Callable[[], object]) -> None:
    """Run `callback` on a shared thread once the request has finished, failed or been cancelled."""
    _callback_thread.watcher().watch(request, callback)
