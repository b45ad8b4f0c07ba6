"""`tw.take`: some slices of an array, which are sent or filled where they lie."""

import operator
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from tensorwire._values.library import Exported, Library, Picks


class Take:
    """What `tw.take` returns. It stands for `np.take(array, indices, axis)`, but holds no data.

    It has `array`, `indices` and `axis`, and the `shape` of the slices together.
    """

    def __init__(self, array: Any, indices: NDArray[np.int64], axis: int) -> None:
        self.array, self.indices, self.axis = array, indices, axis
        self._whole_shape = whole = tuple(array.shape)
        self.shape: tuple[int, ...] = (*whole[:axis], *indices.shape, *whole[axis + 1 :])

    @property
    def dtype(self) -> Any:
        """That of the array."""
        return self.array.dtype

    def __repr__(self) -> str:
        return f"<tensorwire take of {self.indices.size} slices: {self.dtype}, shape {self.shape}>"

    def gather(self) -> Any:
        """The slices in a new array of the same library. Gradients flow through it."""
        self._check_shape()
        flat = self.indices.reshape(-1).copy()  # Torch warns of a read-only one.
        return self.array[(slice(None),) * self.axis + (flat,)].reshape(self.shape)

    def _export(self, for_writing: bool) -> Exported:
        self._check_shape()
        if for_writing and self._repeated is not None:
            raise ValueError(f"the index {self._repeated} is repeated, so it would be filled twice")
        picks = Picks(self.axis, self.indices.reshape(-1), np.array(self.shape, np.int64))
        return Library.of(self.array).export_slices(self.array, picks, for_writing)

    def _check_shape(self) -> None:
        if tuple(self.array.shape) != self._whole_shape:
            raise ValueError(
                f"the array's shape was {self._whole_shape} at tw.take, "
                f"and is {tuple(self.array.shape)} now"
            )

    @cached_property
    def _repeated(self) -> int | None:
        ordered = np.sort(self.indices, axis=None)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        return int(repeats[0]) if repeats.size else None


def take(array: Any, indices: Any, axis: SupportsIndex = 0) -> Take:
    """Stand for these slices of `array`, in a value that is sent or in an `out` that is filled.

    Unlike `array[indices]`, it makes no copy. It fits as an array of that shape would, and arrives
    as one. The indices are copied now, and the array is read or written by the call that gets this.
    """
    if Library.find(array) is None:
        raise TypeError(f"tw.take needs an array, not {type(array).__name__}")
    axis, dimensions = operator.index(axis), len(array.shape)
    if not -dimensions <= axis < dimensions:
        raise np.exceptions.AxisError(axis, dimensions)
    axis %= dimensions
    return Take(array, _checked_indices(indices, axis, array.shape[axis]), axis)


class _OutOfRangeError(IndexError, ValueError):
    """An `IndexError` as NumPy's is, and a `ValueError` as our other bad arguments are."""


def _checked_indices(indices: Any, axis: int, extent: int) -> NDArray[np.int64]:
    library = Library.find(indices)
    given = library.to_numpy(indices) if library else np.asarray(indices)
    is_huge = given.dtype == object and all(type(index) is int for index in given.flat)
    if given.size and given.dtype.kind not in "iu" and not is_huge:
        advice = "; a mask's are np.flatnonzero(mask)" if given.dtype == bool else ""
        raise TypeError(f"the indices must be integers, not {given.dtype}{advice}")
    ends = (int(given.min()), int(given.max())) if given.size else ()
    for index in ends:
        if not -extent <= index < extent:
            raise _OutOfRangeError(f"the index {index} is out of range: axis {axis} has {extent}")
    own = np.array(given, np.int64, order="C")
    if ends and ends[0] < 0:
        np.add(own, extent, out=own, where=own < 0)
    own.flags.writeable = False
    return own
