"""Closing what is still open when the process exits, so that its last sends are not lost."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Protocol


class Closable(Protocol):
    def _stop_receiving(self) -> None: ...
    def _shut(self, after_exception: bool) -> None: ...


_open: dict[Closable, None] = {}
# What must close before a world does, and that world. Each is told whether there was an exception.
_dependents: dict[Callable[[bool], None], object] = {}
_last: list[Callable[[], None]] = []


def close_at_exit(comm: Closable) -> None:
    _open[comm] = None
    # A multiprocessing child leaves through os._exit, after running only these finalizers.
    processes = sys.modules.get("multiprocessing")
    if len(_open) == 1 and processes is not None and processes.parent_process() is not None:
        _register_with_multiprocessing()


def forget(comm: Closable) -> None:
    _open.pop(comm, None)


def close_before(world: object, close: Callable[[bool], None]) -> None:
    _dependents[close] = world


def forget_dependent(close: Callable[[bool], None]) -> None:
    _dependents.pop(close, None)


def close_dependents(world: object, after_exception: bool) -> None:
    """Those of `world`, or with None all."""
    for close, owner in [*_dependents.items()]:
        if world is None or owner is world:
            close(after_exception)


def after_closing_at_exit(callback: Callable[[], None]) -> None:
    _last.append(callback)


def _close_all() -> None:
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    failed = failed or is_failure(sys.exception())
    close_dependents(None, failed)
    # First stop receiving on all: a peer may be waiting to close one before it gets to another.
    for comm in [*_open]:
        comm._stop_receiving()
    for comm in [*_open]:
        comm._shut(failed)


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _register_with_multiprocessing() -> None:
    from multiprocessing import util

    util.Finalize(None, _close_all, exitpriority=0)


def _run_last() -> None:
    for callback in _last:
        callback()


atexit.register(_run_last)  # They run in reverse order.
atexit.register(_close_all)
os.register_at_fork(after_in_child=_dependents.clear)
os.register_at_fork(after_in_child=_open.clear)
