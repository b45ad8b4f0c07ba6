"""One stretch of memory for each rank, as gathers, scatters and all-to-alls need."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

from tensorwire._comm.collectives.steps import Span, consecutive
from tensorwire._core import describe


class Split(NamedTuple):
    """One array cut into a part for each rank: of `counts` elements each, or else equal ones."""

    array: Any
    counts: Sequence[int] | None = None


class Cut(NamedTuple):
    """All that a plan needs to know of the parts."""

    dtype: str
    itemsize: int
    counts: tuple[int, ...]
    joined: bool

    def spans(self, first_buffer: int) -> list[Span]:
        if self.joined:
            return consecutive(first_buffer, self.counts, self.itemsize)
        numbered = enumerate(self.counts, first_buffer)
        return [Span(buffer, 0, count * self.itemsize) for buffer, count in numbered]

    def roles(self, role: str) -> str:
        return role if self.joined else role * len(self.counts)

    def check_part(self, rank: int, dtype: str, count: int) -> None:
        """A rank's message to itself passes no check in the engine."""
        if (dtype, count) != (self.dtype, self.counts[rank]):
            raise ValueError(
                f"this rank's input and output do not fit: {dtype}[{count}] "
                f"against {self.dtype}[{self.counts[rank]}]"
            )

    def __str__(self) -> str:
        if len(set(self.counts)) == 1:
            return f"{self.dtype}[{self.counts[0]}] a rank"
        return f"{self.dtype} in parts of {list(self.counts)}"


def cut(parts: Any, size: int, writable: bool) -> tuple[Cut, tuple[Any, ...]]:
    """Check an array, a list of them or a `Split`. Return their description and their buffers."""
    if not isinstance(parts, list | tuple | Sequence):
        parts = Split(parts)
    if isinstance(parts, Split):
        dtype, shape, itemsize = describe(parts.array, writable)
        total = math.prod(shape)
        counts = (total // size,) * size if parts.counts is None else (*map(index, parts.counts),)
        if len(counts) != size or sum(counts) != total or min(counts) < 0:
            wanted = "equal parts" if parts.counts is None else f"parts of {list(counts)}"
            raise ValueError(f"{total} elements cannot be cut into {wanted} for {size} ranks")
        return Cut(dtype, itemsize, counts, True), (parts.array,)
    if len(parts) != size:
        raise ValueError(f"expected an array for each of {size} ranks, got {len(parts)}")
    dtypes, shapes, itemsizes = zip(*(describe(part, writable) for part in parts), strict=True)
    if len(set(dtypes)) > 1:
        raise ValueError(f"the arrays must have one dtype, not {' and '.join(sorted(set(dtypes)))}")
    return Cut(dtypes[0], itemsizes[0], tuple(map(math.prod, shapes)), False), tuple(parts)
