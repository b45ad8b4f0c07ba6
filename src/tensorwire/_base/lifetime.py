"""Closing what is still open when the process exits, so that its last sends are not lost.

That comes as late as Python still works in full: after its threads and every exit handler.
"""

import _thread
import atexit
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from types import FrameType, ModuleType
from typing import Protocol

from tensorwire._base import locks
from tensorwire._base.deadline import Deadline

_THREAD_GRACE_S = 3.0


class Closable(Protocol):
    def _stop_receiving(self) -> None: ...
    def _shut(self, after_exception: bool) -> None: ...


_open: dict[Closable, None] = {}
# What must close before a world does, and that world. Each is told whether there was an exception.
_dependents: dict[object, tuple[Callable[[bool], None], object]] = {}
_last: list[Callable[[], None]] = []
_closing_aside: set[_thread.LockType] = set()  # Each is held until its thread has closed one.
_failed = False
_hooked_into_atexit = _hooked_into_threading = False


def close_at_exit(comm: Closable, peer_pids: Collection[int]) -> None:
    _open[comm] = None
    _hook_into_atexit()
    _hook_into_threading()
    _hook_into_multiprocessing(peer_pids)


def forget(comm: Closable) -> None:
    _open.pop(comm, None)


def close_before(world: object, close: Callable[[bool], None]) -> Callable[[], object]:
    _dependents[key := object()] = close, world
    return lambda: _dependents.pop(key, None)


def close_dependents(world: object, after_exception: bool) -> None:
    """Those of `world`, or with None all."""
    for key, (close, owner) in [*_dependents.items()]:
        if world is None or owner is world:
            close(after_exception)
            _dependents.pop(key, None)


def after_closing_at_exit(callback: Callable[[], None]) -> None:
    """Call it at exit, once every communicator has closed."""
    _last.append(callback)


def close_without_waiting(comm: Closable) -> None:
    """For finalizers, which run on any thread at any time. An exit still waits for the sends."""
    if comm not in _open:
        return
    comm._stop_receiving()
    closing = locks.new_lock()

    def close() -> None:
        with closing:
            _closing_aside.add(closing)
            try:
                comm._shut(after_exception=False)
            finally:
                _closing_aside.discard(closing)

    with contextlib.suppress(RuntimeError):  # With no thread to be had, it is left to the exit.
        _thread.start_new_thread(close, ())


def close_unless_threads_end(close: Callable[[], None]) -> None:
    """The main thread has done its work. Another may be one that only the closing would end."""
    if _lingering_threads():
        try:
            _Overseer(close).start()
        except RuntimeError:
            close()


class _Overseer(threading.Thread):
    def __init__(self, close: Callable[[], None]) -> None:
        super().__init__(name="tensorwire-grace", daemon=False)
        self._close = close

    def run(self) -> None:
        deadline = Deadline(_THREAD_GRACE_S)
        while (threads := _lingering_threads()) and (left := deadline.left()):
            threads[0].join(left)
        if threads and _open:
            self._close()
            warnings.warn(
                f"tensorwire closed while the thread {threads[0].name!r} was still running, "
                f"{_THREAD_GRACE_S:g} s after the rank's function had ended. Join it before "
                "then, or end its calls with close()",
                RuntimeWarning,
                stacklevel=1,
            )


def _lingering_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if _holds_up_exit(thread)
        and thread is not threading.main_thread()
        and not isinstance(thread, _Overseer)
    ]


def is_failure(error: BaseException | None) -> bool:
    """Whether a `with` block that this ends has failed. `sys.exit(0)` is no failure."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def note_failure() -> None:
    """The process is ending because of an exception, though one that Python counts as handled."""
    global _failed
    _failed = True


def _note_failed_child() -> None:
    """Its parent and its peers learn of the failure only once its threads have ended."""
    if not _failed:
        note_failure()
        close_unless_threads_end(_close_all)


def _close_all() -> None:
    uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    failed = _failed or uncaught or _target_has_raised()
    with _despite_errors():
        close_dependents(None, failed)
    # First stop receiving on all: a peer may be waiting to close one before it gets to another.
    for comm in [*_open]:
        with _despite_errors():
            comm._stop_receiving()
    for comm in [*_open]:
        with _despite_errors():
            comm._shut(failed)
    for closing in [*_closing_aside]:
        with closing:
            pass


@contextlib.contextmanager
def _despite_errors() -> Iterator[None]:
    """One's trouble, such as a warning made an error, must not cost another its sends."""
    try:
        yield
    except Exception:
        sys.excepthook(*sys.exc_info())


class _AfterExitHandlers:
    """`atexit` calls its handlers, newest first, and lets go of them only when all have run."""

    called = False

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        global _hooked_into_atexit
        _hooked_into_atexit = False
        # One that is registered during the exit is never called. Nor is one that multiprocessing
        # clears away in a new child, which is no exit.
        if self.called or not threading.main_thread().is_alive():
            try:
                _close_all()
            finally:
                for callback in _last:
                    callback()


def _hook_into_atexit() -> None:
    global _hooked_into_atexit
    if not _hooked_into_atexit:
        atexit.register(_AfterExitHandlers())
        _hooked_into_atexit = True


def _hook_into_threading() -> None:
    global _hooked_into_threading
    if not _hooked_into_threading:
        _hooked_into_threading = True
        try:
            # As concurrent.futures does. There is no public way.
            threading._register_atexit(_before_threads_are_joined)  # type: ignore[attr-defined]
        except RuntimeError:  # They are being joined already.
            _before_threads_are_joined()


def _before_threads_are_joined() -> None:
    """See to a multiprocessing child, whose way out shows only in its main thread's stack."""
    frames = [*_stack_of_main_thread()]
    bootstrap = next((frame for frame in frames if _module_of(frame) == "process"), None)
    if bootstrap is not None and bootstrap.f_locals.get("exitcode"):
        _note_failed_child()
    # A forked child ends in os._exit. Newer Pythons run the exit handlers first.
    if _hooked_into_threading and any(
        _module_of(frame) in ("popen_fork", "forkserver") and "atexit" not in frame.f_globals
        for frame in frames
    ):
        _start_last_thread()


def _stack_of_main_thread() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    """Its name within multiprocessing, or nothing."""
    package, _, module = str(frame.f_globals.get("__name__")).partition(".")
    return module if package in ("multiprocessing", "multiprocess") else ""


class _LastThread(threading.Thread):
    """Python waits for this thread, which waits for all the others that Python waits for."""

    def run(self) -> None:
        while others := [thread for thread in threading.enumerate() if _holds_up_exit(thread)]:
            for thread in others:
                thread.join()
        _close_all()


def _holds_up_exit(thread: threading.Thread) -> bool:
    return not thread.daemon and not isinstance(thread, _LastThread) and thread.is_alive()


def _start_last_thread() -> None:
    if not any(isinstance(thread, _LastThread) for thread in threading.enumerate()):
        try:
            _LastThread(name="tensorwire-exit", daemon=False).start()
        except RuntimeError:
            _close_all()


def _hook_into_multiprocessing(peer_pids: Collection[int]) -> None:
    util = sys.modules.get("multiprocessing.util")
    if util is None:
        return
    if util.process.parent_process() is not None and len(_open) == 1:
        # Our hook in `threading` may come too late: after that of an executor, which waits.
        util.Finalize(None, _look_for_failure, exitpriority=0)
    _hook_before_joining_children(util, peer_pids)


def _look_for_failure() -> None:
    if _target_has_raised():
        _note_failed_child()


def _target_has_raised() -> bool:
    """A child that was forked in an `except` block also sees its parent's exception."""
    error = sys.exception()
    trace = None if error is None else error.__traceback__
    return trace is not None and _module_of(trace.tb_frame) == "process" and is_failure(error)


def _hook_before_joining_children(util: ModuleType, peer_pids: Collection[int]) -> None:
    """An exit waits for multiprocessing's children. One that is a peer may be waiting for us."""

    def has_child_for_peer() -> bool:
        return any(child.pid in peer_pids for child in util.process.active_children())

    def close_first() -> None:
        util._run_finalizers(0)  # The rest of those that come before the children.
        if has_child_for_peer():
            _close_all()

    if has_child_for_peer():
        util.Finalize(None, close_first, exitpriority=0)


def _start_afresh() -> None:
    global _failed, _hooked_into_threading
    _failed = _hooked_into_threading = False
    _open.clear()
    _dependents.clear()
    _closing_aside.clear()


_hook_into_atexit()
os.register_at_fork(after_in_child=_start_afresh)
