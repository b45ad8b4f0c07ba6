"""Waits for requests that happen outside our calls, such as on a torch future."""

import _signal  # type: ignore[import-not-found]
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from tensorwire import _core
from tensorwire._base import threads
from tensorwire._comm.callbacks import callback_threads

_PACKAGE = os.path.dirname(_core.__file__) + os.sep
_RETRY_SECONDS = 0.005

_tokens = itertools.count(1)
_waits: "dict[int, weakref.ref[Waiting]]" = {}
os.register_at_fork(after_in_child=_waits.clear)


class Waiting:
    """Says that a thread waits for all of `requests`, until `end()` or until this is freed.

    With `inside`, the wait is in native code that this function calls. No signal handler runs
    there, so another thread withdraws the requests on Ctrl-C.
    """

    def __init__(
        self,
        requests: Iterable[_core.Request[Any]],
        inside: CodeType | None = None,
        thread: int | None = None,
    ) -> None:
        self._thread = thread or threading.get_ident()
        self._inside = inside
        self._since_ns = time.monotonic_ns()
        self._requests = requests = [*requests]
        token = next(_tokens)
        relays = inside is not None and _can_relay_to(self._thread)
        self._native = _core.foreign_wait(requests, token, relays)
        # Both are native, which leaves a signal's handler no place to skip them.
        self.end = self._native.end
        _waits[token] = weakref.ref(self, partial(_waits.pop, token))

    def withdraw(self, with_callback: bool = False) -> None:
        """As Ctrl-C does to a blocking call, so it waits for those that have committed."""
        # Again and again, since a receive returns to waiting if its sender withdraws.
        while not self._try_to_withdraw(with_callback):
            time.sleep(_RETRY_SECONDS)

    def _try_to_withdraw(self, with_callback: bool) -> bool:
        blocked = callback_threads(self._requests) if with_callback else []
        return [self._native.withdraw(thread) for thread in blocked or [0]][-1]

    def _is_blocked(self) -> bool:
        if self._native.has_ended():
            return False
        if self._inside is None:
            return True
        frame = sys._current_frames().get(self._thread)
        while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        return frame is not None and frame.f_code is self._inside


class Blocked(NamedTuple):
    thread: int
    since_ns: int
    behind: list[int]
    """The threads whose callbacks hold it up if they block."""


def blocked_threads() -> dict[int, Blocked]:
    """By token."""
    return {
        token: Blocked(one._thread, one._since_ns, callback_threads(one._requests))
        for token, one in _all()
        if one._is_blocked()
    }


def _all() -> list[tuple[int, Waiting]]:
    return [(token, one) for token, ref in _waits.copy().items() if (one := ref())]


def _can_relay_to(thread: int) -> bool:
    """Only of Python's default handler is it known that it will raise."""
    is_main = thread == threading.main_thread().ident
    # `signal.getsignal` tries to make an enum of it, which costs more than all the rest of a wait.
    if is_main and _signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with suppress(RuntimeError):  # Without a thread to spare, the wait must still happen.
            return _interrupter.get() is not None
    return False


def _start_interrupter() -> threading.Thread:
    thread = threads.Daemon("tensorwire-interrupts", _serve)
    thread.start()
    return thread


_interrupter = threads.OnePerProcess(_start_interrupter)


def _serve() -> None:
    while True:
        _core.await_sigint()
        threads.despite_shortage(_end_the_interrupted)


def _end_the_interrupted() -> None:
    """It keeps tokens and not waits, since it is by being freed that a failed one ends."""
    tokens = [token for token, one in _all() if one._native.saw_sigint() and one._is_blocked()]
    # Callbacks may stand between the requests and the thread, and block one after another.
    while tokens := [token for token in tokens if _withdraw(token)]:
        time.sleep(_RETRY_SECONDS)


def _withdraw(token: int) -> bool:
    """False once that wait is over."""
    one = ref() if (ref := _waits.get(token)) else None
    if one is None or one._native.has_ended():
        return False
    one._try_to_withdraw(True)
    return True
