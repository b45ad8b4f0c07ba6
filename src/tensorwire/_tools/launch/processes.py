"""Tying processes' lives together, and ending a whole tree of them."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")


def signal_when_orphaned(parent: int, number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, even one in another session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def settle_standard_streams() -> None:
    """Flush them, and fill the place of any that is closed, or a pipe of the job would take it."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def become(command: Sequence[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them; a program should not.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def end_descendants() -> None:
    """Kill and reap every child, and then the orphans that this gives us, until none is left."""
    while True:
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        import psutil

        killed = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                child.kill()
                killed.append(child.pid)
        if not killed:  # What is left has become another user's.
            return
        for pid in killed:
            os.waitpid(pid, 0)


def describe_status(status: int) -> str:
    """`status` is an exit code, or minus the number of a signal."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status
