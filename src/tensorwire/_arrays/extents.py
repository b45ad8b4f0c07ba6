"""Whether two arrays share a byte, from their addresses and strides alone."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
        reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
        start = address + sum(reach for reach in reaches if reach < 0)
        end = start + sum(map(abs, reaches)) + itemsize
        return cls(start, end, address, shape, strides, itemsize)

    @classmethod
    def of_tensor(cls, tensor: Any) -> "Extent":
        itemsize = tensor.element_size()
        strides = [step * itemsize for step in tensor.stride()]
        return cls.of(tensor.data_ptr(), tensor.shape, strides, itemsize)

    def overlaps(self, other: "Extent") -> bool:
        """Interleaved views, such as two columns of a matrix, do not. In doubt they do."""
        if self.end <= other.start or other.end <= self.start:
            return False
        arrays = np.asarray(_Unread(self)), np.asarray(_Unread(other))
        try:
            return bool(np.shares_memory(*arrays, max_work=_MOST_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


def near_pairs(extents: Sequence[Extent]) -> Iterator[tuple[int, int]]:
    """The places, lower first, of each two whose bounds meet. No others can overlap."""
    reaching: list[int] = []
    for index in sorted(range(len(extents)), key=lambda index: extents[index].start):
        reaching = [other for other in reaching if extents[other].end > extents[index].start]
        yield from ((min(other, index), max(other, index)) for other in reaching)
        reaching.append(index)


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
