"""Sending only the largest numbers."""

import math
import numbers
from typing import Any

import numpy as np

from tensorwire.codecs._base import CHUNK, Codec, narrow_indices
from tensorwire.lowlevel import Array, checked_integer

_SAMPLES = 1 << 14


class TopK(Codec):
    """Send the `k` elements of greatest magnitude in each array, or that `fraction` of them.

    They arrive exactly and the rest as zeros, so no error exceeds the least magnitude sent. With
    `error_feedback`, the rest is added to the next message, so that the sum of what has arrived
    falls short of the sum of what was given only by what is still held back.

    NaN and infinity count as greatest and all arrive, even if there are more than `k`. Zeros are
    never sent.
    """

    def __init__(
        self, fraction: float | None = None, *, k: int | None = None, error_feedback: bool = True
    ) -> None:
        if (fraction is None) == (k is None):
            raise TypeError("give either a fraction, such as TopK(0.01), or a count: TopK(k=100)")
        if fraction is not None:
            if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
                raise TypeError(f"fraction must be a number, not {fraction!r}")
            if not 0 < fraction <= 1:
                raise ValueError(
                    f"fraction must be above 0 and at most 1, not {fraction}; a count goes in k="
                )
        self.fraction = None if fraction is None else float(fraction)
        self.k = None if k is None else checked_integer("k", k, 1, 2**62)
        self.error_feedback = bool(error_feedback)

    def encode(self, array: Array) -> Any:
        flat = array.reshape(-1)
        # The slack keeps 0.07 * 100 from counting as more than 7.
        count = self.k or math.ceil((self.fraction or 0) * flat.size * (1 - 1e-12))
        return _largest(flat, min(count, flat.size))

    def decode(self, payload: Any, shape: tuple[int, ...]) -> Array:
        places, values = payload
        flat = np.zeros(math.prod(shape), values.dtype)
        flat[places] = values
        return flat.reshape(shape)

    def __repr__(self) -> str:
        amount = self.fraction or f"k={self.k}"
        return f"TopK({amount}, error_feedback={self.error_feedback})"


def _magnitudes(values: Array) -> Array:
    """Integers in the order of the magnitudes, with NaN above infinity."""
    bits = values.view(f"i{values.itemsize}")
    magnitudes: Array = bits & np.iinfo(bits.dtype).max
    return magnitudes


def _above(flat: Array, floor: int) -> tuple[Array, Array]:
    """The places and values of the elements whose magnitudes exceed `floor`."""
    places, values = [], []
    for start in range(0, flat.size, CHUNK):
        chunk = flat[start : start + CHUNK]
        found = np.flatnonzero(_magnitudes(chunk) > floor)
        values.append(chunk.take(found))
        places.append(narrow_indices(found + start, flat.size))
    return np.concatenate(places), np.concatenate(values)


def _likely_floor(flat: Array, count: int) -> int:
    """A magnitude that a few more than `count` elements very probably exceed."""
    if flat.size < 4 * _SAMPLES:
        return 0
    # A fixed stride could fall into step with the columns of a matrix. The golden ratio cannot.
    places = np.arange(_SAMPLES) * 0.6180339887498949 % 1 * flat.size
    sample = _magnitudes(flat[places.astype(np.intp)])
    expected = count / flat.size * _SAMPLES
    position = _SAMPLES - math.ceil(expected + 4 * math.sqrt(expected)) - 4
    return 0 if position < 0 else max(int(np.sort(sample)[position]) - 1, 0)


def _largest(flat: Array, count: int) -> tuple[Array, Array]:
    """Their places and values. Selecting among all elements would be several times slower."""
    infinity = int(_magnitudes(np.full(1, np.inf, flat.dtype))[0])
    floor = min(_likely_floor(flat, count), infinity - 1)
    places, values = _above(flat, floor)
    if places.size < count and floor > 0:
        places, values = _above(flat, 0)
    if places.size <= count:
        return places, values
    magnitudes = _magnitudes(values)
    least = min(np.partition(magnitudes, -count)[-count], infinity - 1)
    chosen = magnitudes > least
    ties = np.flatnonzero(magnitudes == least)
    chosen[ties[: max(count - np.count_nonzero(chosen), 0)]] = True
    return places[chosen], values[chosen]
