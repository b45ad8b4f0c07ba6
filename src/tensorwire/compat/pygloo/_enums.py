"""pygloo's three enumerations."""

import enum
from typing import TypeVar

from tensorwire.lowlevel import Op

_OPS: tuple[Op, ...] = "sum", "prod", "min", "max", "and", "or", "xor"


class _Constant(enum.IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class ReduceOp(_Constant):
    """`SUM`, `PRODUCT`, `MIN`, `MAX`, `BAND`, `BOR` and `BXOR`. `UNUSED` is no reduction."""

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    BAND = 4
    BOR = 5
    BXOR = 6
    UNUSED = 7


class allreduceAlgorithm(_Constant):
    """`SUM`, `RING` and `BCUBE`. Each is accepted, but the size chooses the algorithm."""

    SUM = 0
    RING = 1
    BCUBE = 2


class glooDataType_t(_Constant):
    """The type of a buffer's elements, such as `glooInt32` or `glooFloat32`."""

    glooInt8 = 0
    glooUint8 = 1
    glooInt32 = 2
    glooUint32 = 3
    glooInt64 = 4
    glooUint64 = 5
    glooFloat16 = 6
    glooFloat32 = 7
    glooFloat64 = 8


_Kind = TypeVar("_Kind", bound=_Constant)


def member(value: object, kind: type[_Kind]) -> _Kind:
    """Refuse numbers and other enumerations' members: they would silently mean something else."""
    if not isinstance(value, kind):
        raise TypeError(f"expected a member of pygloo.{kind.__name__}, not {value!r}")
    return value


def op_name(op: object) -> Op:
    if member(op, ReduceOp) is ReduceOp.UNUSED:
        raise ValueError("ReduceOp.UNUSED is not a reduction")
    return _OPS[member(op, ReduceOp)]


def dtype_name(datatype: object) -> str:
    return member(datatype, glooDataType_t).name.removeprefix("gloo").lower()
