"""Which arrays of a tree are the same memory, where their bounds alone do not tell."""

from typing import Any, TypeAlias

import numpy as np

from tensorwire._comm.collectives.trees.outline import Item, items_of, refusal
from tensorwire._values.extents import Extent
from tensorwire._values.library import Library
from tensorwire._values.taking import Take
from tensorwire._values.trees import path_text

Tie: TypeAlias = tuple[int, int]
"""The number of an array, and that of the first one with the same elements in the same order."""


def find_ties(description: bytes, arrays: dict[int, Any]) -> list[Tie]:
    """Among these numbered arrays, none of them empty. Raises if any overlap in another way."""
    firsts: dict[tuple[tuple[Extent, ...], object], int] = {}
    ties = []
    for number, array in sorted(arrays.items()):
        pieces = tuple(map(_simplified, _pieces(array)))
        # Takes along different axes may walk the same slices in different orders.
        walk = (array.axis, array.array.shape) if type(array) is Take else None
        if (first := firsts.setdefault((pieces, walk), number)) != number:
            ties.append((number, first))
    owners = [number for (pieces, _), number in firsts.items() for _ in pieces]
    extents = [piece for pieces, _ in firsts for piece in pieces]
    if pair := Extent.find_overlap(extents, lambda one, other: owners[one] != owners[other]):
        items = [item for item in items_of(description) if item.kind == "array"]
        raise overlapping(items[owners[pair[1]]], items[owners[pair[0]]])
    return ties


def overlapping(later: Item, first: Item) -> ValueError:
    reason = f"it overlaps x{path_text(first.path)} in memory, without being the same array"
    return refusal(ValueError, later.path, reason)


def _pieces(array: Any) -> list[Extent]:
    if type(array) is not Take:
        return [_extent(array)]
    return _extent(array.array).slices(array.axis, array.indices.ravel().tolist())


def _extent(array: Any) -> Extent:
    library = Library.of(array)
    if gpu := library.gpu_of(array):
        return gpu.extent(library.checked(array, True))
    carrier = library.export(array, True).carrier
    view = carrier if isinstance(carrier, np.ndarray) else library.to_numpy(array)
    return Extent.of(view.ctypes.data, view.shape, view.strides, view.itemsize)


def _simplified(extent: Extent) -> Extent:
    """Equal for two arrays that walk the same bytes in the same order, whatever their shapes."""
    axes: list[tuple[int, int]] = []
    for count, step in zip(extent.shape, extent.strides, strict=True):
        if axes and count > 1 and axes[-1][1] == count * step:
            axes[-1] = axes[-1][0] * count, step
        elif count > 1:
            axes.append((count, step))
    return extent._replace(shape=tuple(n for n, _ in axes), strides=tuple(s for _, s in axes))
