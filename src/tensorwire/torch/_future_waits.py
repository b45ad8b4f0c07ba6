"""Python's waits for our futures, and for those that are made from them.

Torch waits on a condition variable, where no signal handler runs and nothing shows what for. It
cannot be given a subclass either, since `then` makes its own. So its methods are wrapped, and each
wrapper leaves any future that does not come from us to the original.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.futures import Future
from torch.jit._builtins import _register_builtin

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.torch._dynamo import opaque

Flight = list[tw.Request[Any]]
"""The requests of one of our futures. It is emptied once that future's callbacks have run."""

# A signal may be delivered to another thread, which leaves the main one asleep.
_SIGNAL_SECONDS = 0.05

_native: Any = torch._C
_wait, _then, _jit_wait = _native.Future.wait, _native.Future.then, _native.wait
_collect_all = _native._collect_all  # noqa: SLF001


class _Origin(NamedTuple):
    flights: Sequence[Flight]
    gate: Any  # A lock that is released when the future completes.


_FINISHED = _Origin((), None)
_origins: "dict[weakref.ref[Future[Any]], _Origin]" = {}
_thread = threading.local()


class Completing(NamedTuple):
    flight: Flight
    depth: int
    """One more than that of the callback which made its future, if any did."""


completing: dict[int, Completing] = {}
"""What each thread is running the callbacks of."""


def follow(future: Future[Any], flights: Iterable[Flight]) -> None:
    """Notes what a new future waits for. Call it before the program can add a callback."""
    origin = _FINISHED
    if not future.done():
        origin = _Origin([flight for flight in flights if flight], lowlevel.new_lock())
        origin.gate.acquire()
        # This callback and the next are native, since Ctrl-C in either would be swallowed.
        future.add_done_callback(functools.partial(origin.gate.__exit__, None, None))
    _origins[weakref.ref(future, _origins.pop)] = origin


def note_flight(flight: Flight) -> None:
    if (made := getattr(_thread, "made", None)) is not None:
        made.append(flight)


def flights_of(future: object) -> Sequence[Flight]:
    origin = _origin_of(future)
    return origin.flights if origin else ()


def requests_of(flights: Iterable[Flight]) -> list[tw.Request[Any]]:
    return [request for flight in flights for request in flight.copy()]


def call_and_follow(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a function that hides how its future comes from those that we make meanwhile."""
    outer, made = getattr(_thread, "made", None), list[Flight]()
    try:
        _thread.made = made
        future = function(*arguments)
    finally:
        _thread.made = outer
    if outer is not None:
        outer += made
    if made and isinstance(future, _native.Future) and not _origin_of(future):
        follow(future, made)
    return future


def _origin_of(future: object) -> _Origin | None:
    is_future = isinstance(future, _native.Future)
    return _origins.get(weakref.ref(future)) if is_future else None  # type: ignore[arg-type]


def _block(future: Future[Any]) -> None:
    """As a blocking call does: whatever a signal handler raises withdraws the requests."""
    origin = _origin_of(future)
    if origin is None or future.done():
        return
    waiting, pid = None, os.getpid()
    try:
        if threading.get_ident() in completing:
            _wait_in_a_callback(requests_of(origin.flights))
        waiting = lowlevel.Waiting(requests_of(origin.flights))
        _pass_gate(future, origin.gate, pid)
    except BaseException as error:
        if not isinstance(error, MemoryError):
            # The handler may have run while the first was being made.
            waiting = waiting or lowlevel.Waiting(requests_of(origin.flights))
            running = [one.flight for one in completing.copy().values()]
            waiting.withdraw(any(a is b for a in running for b in origin.flights))
        raise
    finally:
        if waiting is not None:
            waiting.end()


def _wait_in_a_callback(requests: list[tw.Request[Any]]) -> None:
    """As a call of ours, this is seen and ended with the waits that the callback holds up."""
    for request in requests:
        with suppress(RuntimeError):  # The future has the error.
            request.wait(None)


def _pass_gate(future: Future[Any], gate: Any, pid: int) -> None:
    while not future.done():
        if os.getpid() != pid:  # A signal's handler forked, and no thread here completes it.
            raise tw.ClosedError("a forked child cannot wait for its parent's future")
        if gate.acquire(timeout=_SIGNAL_SECONDS):
            gate.release()


def _running(
    callback: Callable[[Any], Any], interrupts: list[BaseException]
) -> Generator[Any, Any, None]:
    """A generator resumes inside its `try`. A function could be interrupted before it got there."""
    caller = threading.get_ident()
    try:
        yield callback((yield None))
    except (KeyboardInterrupt, SystemExit) as error:
        # A finished future calls it at once, and torch would keep this from the program.
        if threading.get_ident() == caller:
            interrupts.append(error)
        raise


@opaque
class _Wrappers:
    def wait(self: Any) -> Any:
        _block(self)
        return _wait(self)

    def jit_wait(self: Any) -> Any:
        _block(self)
        return _jit_wait(self)

    def then(self: Any, callback: Callable[[Any], Any]) -> Any:
        origin = _origin_of(self)
        if origin is None or not callable(callback):
            return _then(self, callback)
        interrupts = list[BaseException]()
        next(run := _running(callback, interrupts))
        child = _then(self, run.send)
        if interrupts:
            raise interrupts.pop()
        follow(child, origin.flights)
        return child

    def collect_all(self: Any) -> Any:
        collected = _collect_all(self)
        if flights := [flight for future in self for flight in flights_of(future)]:
            follow(collected, flights)
        return collected


def apply() -> None:
    _native.Future.wait, _native.Future.then = _Wrappers.wait, _Wrappers.then
    # The original keeps the GIL while it waits, so nothing could complete our future.
    _native.wait = vars(torch)["wait"] = _Wrappers.jit_wait
    _register_builtin(_Wrappers.jit_wait, "aten::wait")  # TorchScript knows it by its identity.
    _native._collect_all = _Wrappers.collect_all  # noqa: SLF001
