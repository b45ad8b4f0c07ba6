"""Sending 1 to 8 bits for each number, with a range for each bucket."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire.codecs._base import CHUNK, Codec, narrow_indices
from tensorwire.lowlevel import Array, checked_integer


class Quantize(Codec):
    """Round each number to one of `2**bits` even levels from its bucket's least to its greatest.

    A bucket is `bucket` consecutive elements. With `step = (greatest - least) / (2**bits - 1)`, the
    error is at most `step / 2`, plus the dtype's own rounding. With `stochastic` it is at most
    `step`, and zero on average; `seed` makes that repeatable.

    NaN and infinity arrive as they are and do not affect their neighbours. A bucket whose elements
    are all equal, such as all zero, is exact.
    """

    def __init__(
        self,
        bits: int = 8,
        bucket: int = 512,
        *,
        stochastic: bool = False,
        seed: int | None = None,
        error_feedback: bool = False,
    ) -> None:
        self.bits = checked_integer("bits", bits, 1, 8)
        self.bucket = checked_integer("bucket", bucket, 1, 2**62)
        self.stochastic = bool(stochastic)
        self.error_feedback = bool(error_feedback)
        self._random = np.random.SFC64(seed) if stochastic else None

    def encode(self, array: Array) -> Any:
        flat = array.reshape(-1)
        codes = np.zeros(-(-flat.size // 8) * 8, np.uint8)
        ranges = np.empty((2, -(-flat.size // self.bucket)), flat.dtype)
        all_finite = True
        with np.errstate(all="ignore"):
            for elements, buckets, width in _chunks(flat.size, self.bucket):
                values, bounds = flat[elements].reshape(-1, width), ranges[:, buckets]
                if not _find_bounds(values, bounds):
                    all_finite = False
                    values = _without_nonfinite(values)
                    _find_bounds(values, bounds)
                codes[elements] = self._levels(values, bounds)
        nonfinite = None
        if not all_finite:
            places = np.flatnonzero(~np.isfinite(flat))
            nonfinite = narrow_indices(places, flat.size), flat[places]
        return self.bucket, _pack(codes, self.bits), ranges, nonfinite

    def decode(self, payload: Any, shape: tuple[int, ...]) -> Array:
        bucket, packed, ranges, nonfinite = payload
        codes, top = _unpack(packed), 2 ** len(packed) - 1
        flat = np.empty(math.prod(shape), ranges.dtype)

        def fill() -> None:
            for elements, buckets, width in _chunks(flat.size, bucket):
                flat[elements] = codes[elements]
                values = flat[elements].reshape(-1, width)
                low, high, exponent = _tamed(ranges[:, buckets])
                values *= (high - low) / top
                values += low
                if exponent is not None:
                    np.ldexp(np.minimum(values, high), exponent, out=values)

        with np.errstate(all="ignore"):
            fill()
        if nonfinite is not None:
            flat[nonfinite[0]] = nonfinite[1]
        return flat.reshape(shape)

    def _levels(self, values: Array, bounds: Array) -> Array:
        """Each value's level, plus a fraction to be cut off."""
        top = 2**self.bits - 1
        low, high, exponent = _tamed(bounds)
        levels = (values if exponent is None else np.ldexp(values, -exponent)) - low
        unit = 1 if self._random is None else 1 << 16
        levels *= np.where(high > low, top * unit / (high - low), 0)
        flat: Array = levels.reshape(-1)
        if self._random is None:
            flat += 0.5
            return flat
        # In fixed point, 16 random bits do what a random float does at a fraction of the cost.
        fixed = flat.astype(np.int32)
        fixed += self._random.random_raw(-(-flat.size // 4)).view(np.uint16)[: flat.size]
        fixed >>= 16
        if fixed.max() > top:
            np.minimum(fixed, top, out=fixed)
        return fixed

    def __repr__(self) -> str:
        return f"Quantize({self.bits}, {self.bucket}, stochastic={self.stochastic})"


def _chunks(size: int, bucket: int) -> Iterator[tuple[slice, slice, int]]:
    """Runs of buckets of one width: their elements, their numbers and that width."""
    whole, step = size // bucket, max(CHUNK // bucket, 1)
    for first in range(0, whole, step):
        last = min(first + step, whole)
        yield slice(first * bucket, last * bucket), slice(first, last), bucket
    if size % bucket:
        yield slice(whole * bucket, size), slice(whole, whole + 1), size % bucket


def _find_bounds(values: Array, bounds: Array) -> bool:
    """Whether all are finite."""
    starts = np.arange(0, values.size, values.shape[1])
    np.minimum.reduceat(values.reshape(-1), starts, out=bounds[0])
    np.maximum.reduceat(values.reshape(-1), starts, out=bounds[1])
    return bool(np.isfinite(bounds).all())


def _without_nonfinite(values: Array) -> Array:
    finite = np.isfinite(values)
    least = np.where(finite, values, np.inf).min(axis=1, keepdims=True)
    return np.where(finite, values, np.where(np.isfinite(least), least, 0))


def _tamed(bounds: Array) -> tuple[Array, Array, Array | None]:
    """The bounds as columns. Where a step could overflow or vanish, divided by 2**exponent."""
    exponent = np.frexp(np.maximum(-bounds[0], bounds[1]))[1][:, None]
    low, high = bounds[:, :, None]
    if np.abs(exponent).max() < 64:
        return low, high, None
    return np.ldexp(low, -exponent), np.ldexp(high, -exponent), exponent


def _pack(codes: Array, bits: int) -> Array:
    """Eight rows of codes become `bits` rows of bytes, so that every operation is on a long row."""
    rows = codes.reshape(8, -1)
    if bits == 8:
        return rows
    packed = np.zeros((bits, rows.shape[1]), np.uint8)
    for number, row in enumerate(rows):
        byte, shift = divmod(number * bits, 8)
        packed[byte] |= row * np.uint8(1 << shift)
        if shift + bits > 8:
            packed[byte + 1] |= row >> (8 - shift)
    return packed


def _unpack(packed: Array) -> Array:
    bits = len(packed)
    if bits == 8:
        return packed.reshape(-1)
    rows = np.empty((8, packed.shape[1]), np.uint8)
    for number, row in enumerate(rows):
        byte, shift = divmod(number * bits, 8)
        np.right_shift(packed[byte], shift, out=row)
        if shift + bits > 8:
            row |= packed[byte + 1] * np.uint8(1 << (8 - shift))
        row &= (1 << bits) - 1
    return rows.reshape(-1)
