"""Makes a join's calls to the store on a thread, because a store may block for ever."""

import contextlib
import os
import queue
import socket
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from tensorwire._base import locks, threads
from tensorwire._base.deadline import Deadline
from tensorwire._base.errors import Error
from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.loop import READ, ready, sleep
from tensorwire.stores._base import DeniedError, Store, UnavailableError
from tensorwire.stores._wrappers import served_store_under

T = TypeVar("T")

REFUSAL_GRACE_S = 3.0
"""How long a refusal must last to be final. It may come from a job that is on its way out."""


class Backoff:
    """Pauses that grow with the time waited: quick when ranks come together, idle when not."""

    def __init__(self) -> None:
        self._started = time.monotonic()

    def seconds(self) -> float:
        jitter = 0.75 + os.urandom(1)[0] / 512  # So that two writers of a key never fall in step.
        return jitter * min(0.001 + (time.monotonic() - self._started) / 8, 0.2)

    async def pause(self) -> None:
        await sleep(self.seconds())


class StoreWorker:
    """One task at a time uses it. `trouble` says what is wrong with the store, if anything."""

    def __init__(self, store: Store, name: str, *, close_store: bool) -> None:
        self.trouble = ""
        self._store, self._close_store = store, close_store
        self._prefix = f"tensorwire/{quote(name, safe='', errors='surrogatepass')}/"
        self._refusal_grace: Deadline | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._bell_lock = locks.new_lock()
        self._thread = threads.Daemon("tensorwire-join", self._work)
        self.take_disagreements()  # Those from before this join are not its own.
        self._bell, self._ear = sockets.pair()

    def start(self) -> bool:
        """False if there is no thread to be had."""
        try:
            self._thread.start()
        except RuntimeError:
            return False
        return True

    def close(self, *, failed: bool) -> None:
        """May be repeated. After a failure it does not wait long for a call that is stuck."""
        self._calls.put(None)
        with self._bell_lock:
            self._bell.close()
        self._ear.close()
        if self._thread.is_alive():
            self._thread.join(0.25 if failed else 10)
        elif self._thread.ident is None and self._close_store:
            self._store.close()

    def take_disagreements(self) -> list[str]:
        served = served_store_under(self._store)
        return served.take_disagreements() if served else []

    async def get(self, key: str) -> bytes | None:
        """The value, or `None` if it is missing or the store is out of reach for now."""
        return await self._call(lambda: self._store.get(self._prefix + key))

    async def set(self, key: str, value: bytes) -> bool:
        await self._call(lambda: self._store.set(self._prefix + key, value))
        return not self.trouble

    async def _call(self, function: Callable[[], T]) -> T | None:
        # Not a Future: every rank would pay for importing it, and logging with it.
        results: list[T] = []
        errors: list[BaseException] = []

        def call() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(error)

        if self._thread.ident is not None:
            self._calls.put(call)
        elif self._close_store:  # One that we opened ourselves, so its calls end.
            call()
        else:
            raise Error("there is no thread to call the store from")
        while not (results or errors):
            try:
                await ready(self._ear, READ, Deadline(0.25).end)
                self._ear.recv(64)
            except TimeoutError:
                self.trouble = self.trouble or "a call to the store has not returned"
        if results:
            self.trouble, self._refusal_grace = "", None
            return results[0]
        if not isinstance(errors[0], UnavailableError):
            raise errors.pop()
        self._note(errors[0])
        return None

    def _note(self, error: UnavailableError) -> None:
        self.trouble = str(error)
        if not isinstance(error, DeniedError):
            self._refusal_grace = None
        elif self._refusal_grace is None:
            self._refusal_grace = Deadline(REFUSAL_GRACE_S)
        elif self._refusal_grace.has_passed():
            raise Error(self.trouble) from None

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            with self._bell_lock, contextlib.suppress(OSError):
                self._bell.send(b".", socket.MSG_NOSIGNAL)
        if self._close_store:
            self._store.close()
