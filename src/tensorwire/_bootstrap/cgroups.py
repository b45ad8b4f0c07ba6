"""The limit that control groups put on this process's CPU time."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # Version 2, and 1.
_USUAL_MOUNTS = (Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/cpu"))


def cpu_quota(proc: Path = Path("/proc/self")) -> float:
    """How many cores' worth of time we may use. A quota also binds every group below it."""
    try:
        folders = list(_own_and_above(proc))
    except (OSError, ValueError):
        folders = []
    return min(map(_quota_of, folders or _USUAL_MOUNTS))


def _own_and_above(proc: Path) -> Iterator[Path]:
    groups = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(proc / "mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        # A container may have only a part of the tree mounted: that below `root`.
        root, top = map(_unescaped, mount.split(" ")[3:5])
        yield Path(top)
        if groups[kind].is_relative_to(root):
            below = groups[kind].relative_to(root)
            if ".." not in below.parts:  # As for a group outside our cgroup namespace.
                yield from (top / group for group in map(Path, [below, *below.parents]))


def _lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _quota_of(folder: Path) -> float:
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No limit reads "max", or -1.
            text = " ".join((folder / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf
