"""The threads that run callbacks for requests. One that blocks holds up only its own queue."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from tensorwire._base import locks, threads
from tensorwire._comm.completion import Watcher
from tensorwire._core import Request

_MOST_THREADS = 32


class _Server:
    def __init__(self) -> None:
        self.watcher = Watcher()
        self.queues: set[Hashable] = set()
        serve = functools.partial(threads.despite_shortage, self._serve)
        thread = threads.Daemon("tensorwire-callbacks", serve)
        thread.start()
        self.ident = thread.ident or 0

    def _serve(self) -> None:
        while True:
            self.watcher.wait()
            self.watcher.run_callbacks()


class _Pool:
    """A queue keeps its thread for as long as that has any callback to run."""

    def __init__(self) -> None:
        self.servers: list[_Server] = []
        self._lock = locks.new_rlock()

    def watch(self, request: Request[Any], callback: Callable[[], None], queue: Hashable) -> None:
        with self._lock:
            self._server_for(queue).watcher.watch(request, callback)

    def _server_for(self, queue: Hashable) -> _Server:
        for server in self.servers:
            if queue in server.queues:
                return server
        if len(self.servers) < _MOST_THREADS and all(one.watcher.load() for one in self.servers):
            self.servers.append(_Server())
        server = min(self.servers, key=lambda one: one.watcher.load())
        server.queues = {queue, *server.queues} if server.watcher.load() else {queue}
        return server


_pool = threads.OnePerProcess(_Pool)


def callback_threads(requests: Iterable[Request[Any]] | None = None) -> list[int]:
    """The ids of all, or of those that have a callback to finish for any of these."""
    servers = _pool.started.servers.copy() if _pool.started else []
    if requests is None:
        return [server.ident for server in servers]
    wanted = {*map(id, requests)}
    return [one.ident for one in servers if not wanted.isdisjoint(map(id, one.watcher.requests()))]


def call_when_done(
    request: Request[Any], callback: Callable[[], object], queue: Hashable = None
) -> None:
    """Run `callback` on a shared thread once the request has finished, failed or been cancelled."""

    def run() -> None:
        try:
            callback()
        except Exception:  # One faulty callback must not strand the others.
            sys.excepthook(*sys.exc_info())

    _pool.get().watch(request, run, queue)
