"""What an op needs besides combining two arrays: the division of a mean, and an identity."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorwire._collectives.steps import Span, Step, combine, copy, divide

OPS = ("sum", "prod", "min", "max", "mean", "and", "or", "xor")
_SHORT_RANGE = ("float16", "complex32", "float8")


@dataclass(frozen=True)
class Arithmetic:
    """An op on one dtype among `size` ranks."""

    op: str
    dtype: str
    size: int

    def __post_init__(self) -> None:
        if not isinstance(self.op, str):
            raise TypeError(f"op must be a string such as 'sum', not {type(self.op).__name__}")
        if self.op not in OPS:
            raise ValueError(f"op must be one of {', '.join(OPS)}, not {self.op!r}")

    @property
    def halvings(self) -> int:
        """How often each term of a mean is halved, so that the sum of the terms cannot overflow.

        Halving is exact, short of the subnormals. Dividing by the size first would not be.
        """
        if self.op == "mean" and self.dtype.startswith(_SHORT_RANGE):
            return (self.size - 1).bit_length()
        return 0

    def prepare(self, term: Span) -> list[Step]:
        """Steps that make one rank's data ready to be combined, in place."""
        return [divide(term, 1 << self.halvings)] if self.halvings else []

    def prepare_aside(self, term: Span, spare: Span) -> tuple[Span, list[Step]]:
        """The same for data that must not change. Also says where the result lies."""
        return (spare, [copy(spare, term), *self.prepare(spare)]) if self.halvings else (term, [])

    def finish(self, total: Span, terms: int) -> list[Step]:
        """Steps that turn the combination of `terms` ranks' data into the result, in place."""
        if self.op != "mean" or terms == 1 << self.halvings:
            return []
        return [divide(total, terms)] + [combine(total, total, total)] * self.halvings


def identity(op: str, dtype_name: str, count: int) -> NDArray[np.uint8]:
    """The bytes of `count` elements that leave any other unchanged under `op`."""
    import ml_dtypes  # slow to import; it also teaches NumPy the names of its dtypes

    limits: Any = ml_dtypes.iinfo if "int" in dtype_name else ml_dtypes.finfo
    dtype = np.dtype(dtype_name)
    value: Any = {"prod": 1, "and": -1}.get(op, 0)
    if op in ("min", "max"):
        if dtype_name == "bool":
            lowest, highest = 0.0, 1.0
        elif "int" in dtype_name:
            lowest, highest = limits(dtype).min, limits(dtype).max
        elif np.isinf(np.array(math.inf).astype(dtype)):
            lowest, highest = -math.inf, math.inf
        else:
            lowest, highest = float(limits(dtype).min), float(limits(dtype).max)
        value = highest if op == "min" else lowest
    return np.full(count, np.array(value).astype(dtype)).view(np.uint8)
