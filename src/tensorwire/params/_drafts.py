"""Replacing a file atomically, and clearing away what killed attempts have left.

Each attempt works in a folder of its own beside the file, which also catches the temporary files of
safetensors. It locks a file in there, and the kernel lets go of that lock when the process ends.
"""

import contextlib
import fcntl
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_FOLDER = re.compile(r"\.tensorwire-([0-9a-f]{8})-[0-9a-f]{16}\.saving")
_CONTENTS = re.compile(r"lock|draft|\.tmp[0-9A-Za-z]{6}")
# Some shared file systems keep locks within each host, so another host's folder must be idle too.
_IDLE_SECONDS = 3600


def replace(target: Path, fill: Callable[[Path], None]) -> None:
    """`fill` writes the new file, at the path that it is given, and flushes it to disk."""
    _clear_away(target.parent)
    while not _attempt(target, fill):
        pass
    descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _attempt(target: Path, fill: Callable[[Path], None]) -> bool:
    """False if another save cleared the folder away, in the moment before it was locked."""
    folder = target.with_name(f".tensorwire-{_host()}-{secrets.token_hex(8)}.saving")
    draft = folder / "draft"
    try:
        folder.mkdir()
        try:
            lock = _open_lock(folder)
        except FileNotFoundError:
            return False
        with lock:
            with contextlib.suppress(OSError):  # Where there are no locks, nothing is cleared away.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_in_place(lock, folder):
                return False
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            fill(draft)
            draft.chmod(mode)
            draft.replace(target)
        return True
    finally:
        _remove(folder)


def _clear_away(parent: Path) -> None:
    try:
        names = os.listdir(parent)
    except PermissionError:
        return
    for name in names:
        match = _FOLDER.fullmatch(name)
        if match is None:
            continue
        folder = parent / name
        with contextlib.suppress(OSError):
            if folder.is_symlink() or not all(map(_CONTENTS.fullmatch, os.listdir(folder))):
                continue
            if match[1] != _host() and not _is_idle(folder):
                continue
            with _open_lock(folder) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _is_in_place(lock, folder):
                    _remove(folder)


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_CONTENTS.fullmatch, os.listdir(folder)):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _open_lock(folder: Path) -> BinaryIO:
    def without_links(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW, 0o666)

    return open(folder / "lock", "ab", opener=without_links)


def _is_in_place(lock: BinaryIO, folder: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(lock.fileno()), (folder / "lock").stat())
    except FileNotFoundError:
        return False


def _is_idle(folder: Path) -> bool:
    changed = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    return time.time() - changed > _IDLE_SECONDS


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
