"""Sending 16 bits for each number."""

from typing import Any

import numpy as np

from tensorwire.codecs._base import CHUNK, Codec
from tensorwire.lowlevel import Array, numpy_dtype

_SMALLEST_NORMALS = np.full(CHUNK // 4, 2.0**-14, np.float32)  # An array is faster than a scalar.
_REBIAS = -(113 << 10) % 2**16  # From float32's exponent to float16's, in the low 16 bits.


class Cast(Codec):
    """Round to "float16" or "bfloat16". Arrays that have 16 bits already pass untouched.

    For float16 the error is at most `max(2**-11 * abs(x), 2**-25)`, and magnitudes from 65,520 up
    become infinite. For bfloat16 it is at most `max(2**-8 * abs(x), 2**-134)`, and magnitudes
    above 3.39e38 may become infinite. NaN, infinity and zero arrive as they are.
    """

    def __init__(self, dtype: object = "float16") -> None:
        self.dtype = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        if self.dtype not in ("float16", "bfloat16"):
            raise ValueError(f'dtype must be "float16" or "bfloat16", not {dtype!r}')

    def encode(self, array: Array) -> Any:
        with np.errstate(all="ignore"):
            if self.dtype == "bfloat16" or array.dtype != np.float32 or array.size < 4096:
                return array.astype(numpy_dtype(self.dtype))
            flat, halves = array.reshape(-1), np.empty(array.size, np.float16)
            for start in range(0, flat.size, CHUNK // 4):
                part = slice(start, start + CHUNK // 4)
                _round_to_half(flat[part], halves[part])
            return halves

    def decode(self, payload: Any, shape: tuple[int, ...]) -> Array:
        return np.asarray(payload, np.float32).reshape(shape)

    def __repr__(self) -> str:
        return f"Cast({self.dtype!r})"


def _round_to_half(values: Array, out: Array) -> None:
    """The same bits as NumPy's cast, which takes one element at a time and crawls on small ones."""
    magnitudes = np.abs(values)
    # Adding 2**13 times a number's power of two rounds it to float16's precision, and leaves its
    # significand in the low bits of the sum. Below 2**-14, float16's precision stays the same.
    powers = np.maximum(magnitudes, _SMALLEST_NORMALS[: values.size]).view(np.uint32)
    powers &= 0x7F800000
    ordinary = magnitudes.max() < 65520
    magnitudes += (powers + np.uint32((13 << 23) + _REBIAS)).view(np.float32)
    bits = magnitudes.view(np.uint32)
    powers >>= 13
    bits += powers
    out.view(np.uint16)[:] = bits
    out.view(np.uint16)[:] |= np.signbit(values).view(np.uint8) * np.uint16(0x8000)
    if not ordinary:
        beyond = ~(np.abs(values) < 65520)
        out[beyond] = values[beyond]
