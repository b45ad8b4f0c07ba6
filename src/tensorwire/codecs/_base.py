"""What a codec must provide."""

import abc
import sys
from typing import Any

import numpy as np

from tensorwire.lowlevel import Array

CHUNK = 1 << 17
"""Elements to work on at a time, so that several passes stay in the processor's cache."""

GREATEST = {
    "float16": (2 - 2**-10) * 2.0**15,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": (2 - 2**-23) * 2.0**127,
    "float64": sys.float_info.max,
}


class Codec(abc.ABC):
    """Compresses one array. Subclass it, and write `encode` and `decode`.

    One codec may serve any number of channels and threads.
    """

    error_feedback: bool = False
    """Whether what one message leaves out is added to the next message of the same stream."""
    bytes_in: int = 0
    """The size of all the arrays that it has encoded in this process."""
    bytes_out: int = 0
    """The size of the arrays and bytes that they became."""

    @property
    def name(self) -> str:
        """By this the receiver picks its codec."""
        return type(self).__qualname__

    @abc.abstractmethod
    def encode(self, array: Array) -> Any:
        """Turn an array into any value that can be sent.

        The array is NumPy's, float32 or float64, contiguous, read-only, and neither empty nor 0-d.
        """

    @abc.abstractmethod
    def decode(self, payload: Any, shape: tuple[int, ...]) -> Array:
        """Make a new NumPy array of this shape. It is then cast to the sender's dtype."""


def narrow_indices(indices: Array, size: int) -> Array:
    return indices.astype(np.min_scalar_type(size - 1))


def narrowed(array: Array, dtype: np.dtype[Any]) -> Array:
    """A cast in which finite numbers stay finite: those beyond the range stop at its ends."""
    if array.dtype != dtype and array.size > 0 and not np.can_cast(array.dtype, dtype):
        limit = GREATEST[dtype.name]
        if not -limit <= float(array.min()) <= float(array.max()) <= limit:
            array = np.where(np.isfinite(array), array.astype("f8").clip(-limit, limit), array)
    return array.astype(dtype, copy=False)
