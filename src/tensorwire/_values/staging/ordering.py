"""The order among a group's staged collectives.

The engine runs them one after another, but on mirrors. So one that reads or writes what an earlier
one writes must not begin its copies until that one's upload is over; the others overlap freely.
They also finish in order. Each waits only for earlier ones of its own group, which the engine would
run first anyway, so this cannot deadlock.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property

from tensorwire._core import Stage, Staged
from tensorwire._values.staging.copying import Leaf
from tensorwire._values.staging.worker import Job, Wait

_numbers = itertools.count()
_turns: dict[int, "Turn"] = {}  # In the order of their calls.


class Turn:
    """An operation's place. It is made by the caller, and then used only by the staging thread."""

    def __init__(self, staged: Staged, read: Sequence[Leaf], written: Sequence[Leaf]) -> None:
        self._staged, self._number = staged, next(_numbers)
        self._read, self._written = read, written
        self._previous: Staged | None = None
        self._earlier_failed = False

    def take(self) -> None:
        _turns[self._number] = self

    def leave(self, failed: bool = False) -> None:
        """As on the CPU, a collective that has failed fails those after it."""
        if failed and self.is_collective():
            for other in self._of_group():
                other._earlier_failed |= other._number > self._number
        _turns.pop(self._number, None)

    def is_collective(self) -> bool:
        """False until it has started."""
        return self._staged.group != 0

    def after_earlier_writers(self) -> Job:
        earlier = [one for one in self._of_group() if one._number < self._number]
        if not earlier:
            return self._after(None)
        self._previous = earlier[-1]._staged
        used = _Footprint([*self._read, *self._written])
        # They finish in order, so the latest stands for all.
        writers = (one._staged for one in reversed(earlier) if one._writes.overlaps(used))
        return self._after(next(writers, None))

    def after_all_earlier(self) -> Job:
        return self._after(self._previous)

    def _after(self, other: Staged | None) -> Job:
        while other is not None and Stage.OVER not in (other.stage, self._staged.stage):
            yield Wait.OTHER_JOB
        if self._earlier_failed:
            raise RuntimeError("it was one for an earlier collective of this communicator")

    def _of_group(self) -> list["Turn"]:
        turns = [*_turns.values()]  # In one step, since callers add to it.
        return [one for one in turns if one._staged.group == self._staged.group]

    @cached_property
    def _writes(self) -> "_Footprint":
        return _Footprint(self._written)


class _Footprint:
    """The memory of some arrays. All of a process's GPUs share one address space."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._extents = [leaf.gpu.extent(leaf.array) for leaf in leaves]
        self._start = min((extent.start for extent in self._extents), default=0)
        self._end = max((extent.end for extent in self._extents), default=0)

    def overlaps(self, other: "_Footprint") -> bool:
        if self._end <= other._start or other._end <= self._start:
            return False
        return any(ours.overlaps(theirs) for ours in self._extents for theirs in other._extents)
