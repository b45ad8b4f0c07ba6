"""The process's limit on file descriptors: raising it where that is allowed, and explaining it."""

import contextlib
import os
import resource
from collections.abc import Iterator

from tensorwire._base import locks
from tensorwire._base.errors import Error

_promised: dict[object, int] = {}  # To threads that are about to open them.
_raising = locks.new_rlock()
os.register_at_fork(
    before=_raising.acquire, after_in_parent=_raising.release, after_in_child=_raising.release
)
os.register_at_fork(after_in_child=_promised.clear)


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def in_use() -> int:
    try:
        return len(os.listdir("/proc/self/fd")) - 1  # The listing holds one itself.
    except OSError:  # There is no /proc, or no descriptor to read it with.
        return sum(map(_is_open, range(min(limit(), 1 << 16))))


def _is_open(descriptor: int) -> bool:
    try:
        os.get_inheritable(descriptor)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def room_for(count: int) -> Iterator[int]:
    """Raise the soft limit, for good, if `count` more would not fit. Yields how many are open."""
    key = object()
    try:
        with _raising:
            _promised[key] = count
            wanted, used = sum([*_promised.values()]), in_use()
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if used + wanted > soft:
                # The program keeps the room that it had. Not up to the hard limit: `select` fails
                # on high numbers, and some programs that we may start close every possible one.
                with contextlib.suppress(ValueError, OSError):
                    resource.setrlimit(
                        resource.RLIMIT_NOFILE, (min(max(soft, used) + wanted, hard), hard)
                    )
        yield used
    finally:
        _promised.pop(key, None)


def require(count: int, who: str) -> None:
    with room_for(count) as used:
        if used + count > limit():
            raise shortage(who, used + count)


def shortage(who: str, needed: int) -> Error:
    """`needed` is a limit that would do."""
    if needed <= limit():
        return Error(
            f"too many open files: {who} ran out of file descriptors. The limit of {limit()} "
            "was enough, so other code took them, or the system has none left. See `ulimit -n`"
        )
    return Error(
        f"too many open files: {who} needs up to {needed} file descriptors, and the limit is "
        f"{limit()}. Raise the hard limit to that, as with `ulimit -n {needed}`"
    )
