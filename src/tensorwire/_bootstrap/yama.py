"""Letting the job's other ranks use cross-memory attach on us, where Yama would forbid it.

With `kernel.yama.ptrace_scope` at 1, only a process's ancestors may read its memory, and ranks are
siblings. A process may name one ptracer, which admits that process and all its descendants.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensorwire._base import settings

_PR_SET_PTRACER = 0x59616D61


def name_supervisor(pid: int) -> None:
    """In a new rank. It goes by the environment since the process that joins may be our child."""
    with suppress(ValueError):  # It stays for `tw.init` to report: it may be a misspelt "off".
        if settings.PTRACER.read() != "off":
            os.environ[settings.PTRACER.variable] = str(pid)


def admit_peers(chosen: settings.RankSettings, local_peers: int) -> None:
    """Call it at each join, as a fork does not inherit it, and before a peer hears of our probe."""
    if not local_peers or not chosen.cross_memory:
        return
    pid = os.getppid() if chosen.ptracer == "parent" else chosen.ptracer
    # An id that outlived its job, or came from another host, may now be anyone's.
    if isinstance(pid, int) and pid in _ancestors():
        # Without Yama this fails with EINVAL. Either way the probe shows what peers may do.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def _ancestors() -> Iterator[int]:
    """Nearest first, as far as we can see. Not process 1, which would admit everyone."""
    pid = os.getppid()
    with suppress(OSError):
        while pid > 1:
            yield pid
            if os.readlink("/proc/self") != str(os.getpid()):
                return  # This /proc has the ids of another namespace.
            # The command's name comes first, in brackets, and may hold any bytes.
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
