"""What an op needs besides combining two arrays: the division of a mean, and an identity."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from tensorwire._comm.collectives.placement import Placement
from tensorwire._comm.collectives.steps import (
    Phase,
    Scratch,
    Span,
    Step,
    combine,
    copy,
    divide,
    plan_of,
)
from tensorwire._core import Plan
from tensorwire._values.dtypes import numpy_dtype

Op: TypeAlias = Literal["sum", "prod", "min", "max", "mean", "and", "or", "xor"]
"""A reduction's name: "sum", "prod", "min", "max", "mean", "and", "or" or "xor"."""
OPS = get_args(Op)
_SHORT_RANGE = ("float16", "complex32", "float8")

# The bits of 0, 1, the lowest and the highest value, for the dtypes that torch has and NumPy lacks.
# Asking ml_dtypes would import it, which is slow. float8_e8m0fnu has no zero, and gets NaN.
_TORCH_FLOATS = {
    "bfloat16": ("u2", 0, 0x3F80, 0xFF80, 0x7F80),
    "complex32": ("u4", 0, 0x3C00, 0xFC00, 0x7C00),
    "bcomplex32": ("u4", 0, 0x3F80, 0xFF80, 0x7F80),
    "float8_e4m3fn": ("u1", 0, 0x38, 0xFE, 0x7E),
    "float8_e4m3fnuz": ("u1", 0, 0x40, 0xFF, 0x7F),
    "float8_e5m2": ("u1", 0, 0x3C, 0xFC, 0x7C),
    "float8_e5m2fnuz": ("u1", 0, 0x40, 0xFF, 0x7F),
    "float8_e8m0fnu": ("u1", 0xFF, 0x7F, 0x00, 0xFE),
}


def check_op(op: object) -> None:
    if not isinstance(op, str):
        raise TypeError(f"op must be a string such as 'sum', not {type(op).__name__}")
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}")


@lru_cache(maxsize=256)
def is_defined(op: str, dtype: str) -> bool:
    """Only the core knows which kernels it has."""
    try:
        Plan("", "", [], 0, dtype, op)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Arithmetic:
    """An op on one dtype among `size` ranks."""

    op: str
    dtype: str
    size: int

    def __post_init__(self) -> None:
        check_op(self.op)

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

    def combine_raw(
        self, slots: Sequence[Span], own: int, mine: Span, out: Span, scratch: Scratch
    ) -> list[Step]:
        """Prepare and combine what the ranks put in `slots`, and `mine`, which must not change."""
        terms, steps = [*slots], []
        if self.halvings:
            steps = [copy(terms[own], mine), *(step for t in terms for step in self.prepare(t))]
        else:
            terms[own] = mine
        return steps + combine_in_order(terms, own, out, scratch.take(mine.nbytes))

    def finish(self, total: Span, terms: int) -> list[Step]:
        """Steps that turn the combination of `terms` ranks' data into the result, in place."""
        if self.op != "mean" or terms == 1 << self.halvings or not total.nbytes:
            return []
        return [divide(total, terms)] + [combine(total, total, total)] * self.halvings

    def plan(
        self,
        place: Placement,
        call: str,
        roles: str,
        phases: list[Phase],
        in_place: tuple[Span, Span] | None = None,
    ) -> Plan:
        return plan_of(place, call, roles, phases, in_place, self.dtype, self.op)


def combine_in_order(terms: Sequence[Span], own: int, out: Span, spare: Span) -> list[Step]:
    """`out` may be the same memory as term `own`, so it is not written before that is read."""
    total, steps = terms[0], []
    for index, term in enumerate(terms[1:], 1):
        target = out if index >= own else spare
        steps.append(combine(target, total, term))
        total = target
    return steps if total == out else [copy(out, total)]


def identity(op: str, dtype_name: str, count: int) -> NDArray[np.uint8]:
    """The bytes of `count` elements that leave any other unchanged under `op`."""
    if dtype_name in _TORCH_FLOATS:
        bits, zero, one, bottom, top = _TORCH_FLOATS[dtype_name]
        pattern = {"prod": one, "max": bottom, "min": top}.get(op, zero)
        return np.full(count, pattern, bits).view(np.uint8)
    dtype = numpy_dtype(dtype_name)
    library = sys.modules["ml_dtypes"] if dtype.isbuiltin == 2 else np
    limits = library.iinfo if "int" in dtype_name else library.finfo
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
