"""Whether two arrays share a byte, from their addresses and strides alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_MOST_WORK = 100_000  # The exact question is NP-complete.


class Extent(NamedTuple):
    """The memory of an array that has elements. It may be a GPU's."""

    start: int
    end: int
    address: int
    shape: Sequence[int]
    strides: Sequence[int]  # In bytes.
    itemsize: int

    @classmethod
    def of(
        cls, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int
    ) -> "Extent":
        """Where the array at this address lies. `strides` are in bytes."""
        reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
        start = address + sum(reach for reach in reaches if reach < 0)
        end = start + sum(map(abs, reaches)) + itemsize
        return cls(start, end, address, shape, strides, itemsize)

    def slices(self, axis: int, indices: Iterable[int]) -> list["Extent"]:
        """One for each of these places along the axis."""
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        addresses = (self.address + index * self.strides[axis] for index in indices)
        return [Extent.of(address, shape, self.strides, self.itemsize) for address in addresses]

    def width_modulo(self, period: int) -> int:
        """Each of its bytes is less than this after `start`, modulo `period`."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.itemsize + sum((n - 1) * abs(step) for n, step in axes if step % period)

    def overlaps(self, other: "Extent") -> bool:
        """Interleaved views, such as two columns of a matrix, do not. In doubt they do."""
        if self.end <= other.start or other.end <= self.start:
            return False
        arrays = np.asarray(_Unread(self)), np.asarray(_Unread(other))
        try:
            return bool(np.shares_memory(*arrays, max_work=_MOST_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    @staticmethod
    def find_overlap(
        extents: Sequence["Extent"], matters: Callable[[int, int], bool] = lambda *_: True
    ) -> tuple[int, int] | None:
        """The places, lower first, of two that overlap, among the pairs for which that matters."""
        pairs = (pair for pair in near_pairs(extents) if matters(*pair))
        return next(((i, j) for i, j in pairs if extents[i].overlaps(extents[j])), None)


def near_pairs(extents: Sequence[Extent]) -> Iterator[tuple[int, int]]:
    """The places, lower first, of each two that may overlap. No others can."""
    for cluster in _clusters(extents):
        members = [extents[index] for index in cluster]
        # The bounds of a matrix's columns all meet, but modulo a row's length they lie apart.
        period = _sparsest_period(members)
        spans = []
        for index, extent in zip(cluster, members, strict=True):
            low = (extent.start - members[0].start) % period
            high = low + min(extent.width_modulo(period), period)
            spans.append((low, high, index))
            if high > period:
                spans.append((0, high - period, index))
        reaching: list[tuple[int, int]] = []
        for low, high, index in sorted(spans):
            reaching = [(end, other) for end, other in reaching if end > low]
            yield from ((min(other, index), max(other, index)) for _, other in reaching)
            reaching.append((high, index))


def _clusters(extents: Sequence[Extent]) -> list[list[int]]:
    """The places of those that are chained together by their bounds, each from its lowest up."""
    clusters: list[list[int]] = []
    end = 0
    for index in sorted(range(len(extents)), key=lambda index: extents[index].start):
        if extents[index].start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, extents[index].end)
    return [cluster for cluster in clusters if len(cluster) > 1]


def _sparsest_period(cluster: Sequence[Extent]) -> int:
    whole = max(extent.end for extent in cluster) - cluster[0].start
    steps = [abs(step) for step in cluster[len(cluster) // 2].strides if step]
    return min(
        [whole, *steps],
        key=lambda period: sum(extent.width_modulo(period) for extent in cluster) / period,
    )


class _Unread:
    """Lets NumPy reason about memory that must not be touched."""

    def __init__(self, extent: Extent) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (extent.address, True),
            "shape": tuple(extent.shape),
            "strides": tuple(extent.strides),
            "typestr": f"|V{extent.itemsize}",
        }
