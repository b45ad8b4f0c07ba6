"""Requests under asyncio. The native `Request` passes its coroutine methods on to these."""

import asyncio
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from tensorwire._comm.completion import Watcher
from tensorwire._core import Request

T = TypeVar("T")

_of_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Watcher]"
_of_loop = weakref.WeakKeyDictionary()
_awaiters: dict[Request[Any], set["_Awaiter"]] = {}
_steps: dict[tuple[object, Request[Any]], Generator[Any, None, Any]] = {}


class _Awaiter(asyncio.Future[None]):
    """What one task sleeps on until the request has finished."""

    def __init__(self, request: Request[Any]) -> None:
        super().__init__()
        self._request = request

    def wake(self) -> None:
        if not self.done():
            self.set_result(None)

    def cancel(self, msg: Any = None) -> bool:
        # `Task.cancel` calls this even once it is done. Acting here, and not when the task next
        # runs, keeps the message in its place for a receive that starts in between.
        self.leave()
        _abandon(self._request)
        return super().cancel(msg)

    def enter(self) -> None:
        _awaiters.setdefault(self._request, set()).add(self)

    def leave(self) -> None:
        others = _awaiters.get(self._request, set())
        others.discard(self)
        if not others:
            _awaiters.pop(self._request, None)


def _abandon(request: Request[Any]) -> None:
    if not _awaiters.get(request):
        request._abandon()


def _watcher() -> Watcher:
    loop = asyncio.get_running_loop()
    watcher = _of_loop.get(loop)
    if watcher is None:
        watcher = Watcher()
        loop.add_reader(watcher.fileno(), watcher.run_callbacks)
        _of_loop[loop] = watcher
    return watcher


def _until_done(request: Request[Any]) -> Generator[Any, None, None]:
    watcher, awaiter = _watcher(), _Awaiter(request)
    token = None
    try:
        awaiter.enter()
        token = watcher.watch(request, awaiter.wake)
        yield from awaiter
    finally:
        awaiter.leave()
        if token is not None:
            watcher.unwatch(request, token)


def _until_settled(request: Request[Any]) -> Generator[Any, None, None]:
    while not request.done():
        yield from _until_done(request)
        request._reclaim()  # A cancel can be taken back.


def awaiting(request: Request[T]) -> Generator[Any, None, T]:
    """`Request.__await__`."""
    try:
        request._reclaim()
        yield from _until_settled(request)
        return request.wait()
    except GeneratorExit:
        raise
    except BaseException:
        _abandon(request)
        raise


# `wait_for`, `gather` and the like put a request in a task. They would wrap a mere awaitable in a
# coroutine of their own, and a task that is cancelled before it first runs never enters that, so
# the request would stay posted and swallow a message. A coroutine is told.


def step(request: Request[Any]) -> Any:
    """`Request.send`."""
    key = (asyncio.current_task(), request)
    steps = _steps.pop(key, None) or awaiting(request)
    future = next(steps)
    _steps[key] = steps
    return future


def throw(request: Request[Any], error: tuple[Any, ...]) -> Any:
    """`Request.throw`."""
    steps = _steps.pop((asyncio.current_task(), request), None)
    if steps is None:
        _abandon(request)
        steps = awaiting(request)
    return steps.throw(*error)


def close(request: Request[Any]) -> None:
    """`Request.close`."""
    _abandon(request)
