"""The numbers of a tree. Every rank gets all the others', and combines them in rank order.

No fixed dtype would do: an int may have any size, and be a float on another rank.
"""

import operator
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np

from tensorwire._comm.collectives.arithmetic import is_defined
from tensorwire._comm.collectives.trees.outline import Item, refusal
from tensorwire._comm.collectives.trees.refilling import Frame, Opened, route_to
from tensorwire._comm.explain import explain_unbuilt
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.registry import UnbuiltError
from tensorwire._values.trees import Path


def _least(left: Any, right: Any) -> Any:
    """Unlike `min`, it lets a NaN win on either side, as in an array."""
    return right if right < left or right != right else left


def _greatest(left: Any, right: Any) -> Any:
    return right if right > left or right != right else left


_INTEGERS = {bool, int}
_REALS = {*_INTEGERS, float}
_ALL = {*_REALS, complex}
# For each op: the Python types that it suits, what combines two of those, and two of NumPy's.
_OPS: dict[str, tuple[set[type], Callable[[Any, Any], Any], np.ufunc]] = {
    "sum": (_ALL, operator.add, np.add),
    "mean": (_ALL, operator.add, np.add),
    "prod": (_ALL, operator.mul, np.multiply),
    "min": (_REALS, _least, np.minimum),
    "max": (_REALS, _greatest, np.maximum),
    "and": (_INTEGERS, operator.and_, np.bitwise_and),
    "or": (_INTEGERS, operator.or_, np.bitwise_or),
    "xor": (_INTEGERS, operator.xor, np.bitwise_xor),
}


class Numbers:
    """Those of any tree of one form. `items` are in the order that the ranks agree on."""

    def __init__(self, items: Sequence[Item], op: str) -> None:
        self._paths = [item.path for item in items]
        self._route = route_to([item.places for item in items])
        self._op = op
        self._suited, self._combine, self._ufunc = _OPS[op]

    def __call__(
        self, tree: object, opened: Opened | None
    ) -> tuple[list[Any], Callable[[list[Any]], Any]]:
        """This rank's numbers, and what makes the result out of every rank's."""
        terms: list[Any] = [None] * len(self._paths)
        if isinstance(self._route, int):
            frame, terms[0] = None, tree
        else:
            frame = Frame(tree, self._route, opened or {}, terms)
        if not self._suited.issuperset(map(type, terms)):
            terms = [*map(self._checked, self._paths, terms)]
        return terms, partial(self._result, frame)

    def _checked(self, path: Path, term: Any) -> Any:
        if isinstance(term, np.generic) and not isinstance(term, str | bytes):
            dtype = dtype_name(term.dtype)
            if is_defined(self._op, dtype) or (self._op == "mean" and _is_integral(term.dtype)):
                return term
            raise refusal(ValueError, path, f"op {self._op!r} is not defined for dtype {dtype}")
        kind = next((kind for kind in (bool, int, float, complex) if isinstance(term, kind)), None)
        if kind is None or isinstance(term, Enum):
            reason = (
                f"its type is {type(term).__name__}, but only arrays and numbers can be combined, "
                "in dicts, lists, tuples and the types given to tw.register"
            )
            raise refusal(TypeError, path, reason)
        if kind not in self._suited:
            raise refusal(ValueError, path, f"op {self._op!r} is not defined for a {kind.__name__}")
        return kind(term)

    def _result(self, frame: Frame | None, rows: list[list[Any]]) -> Any:
        is_plain = _ALL.issuperset(map(type, chain.from_iterable(rows)))
        total_of = self._of_python if is_plain else self._of_any
        totals: list[Any] = []
        try:
            for terms in zip(*rows, strict=True):
                totals.append(total_of(terms))
        except OverflowError as error:
            raise refusal(OverflowError, self._paths[len(totals)], str(error)) from None
        if frame is None:
            return totals[0]
        try:
            return frame.filled(totals)
        except UnbuiltError as error:
            explain_unbuilt(error, None, frame.filled(totals, must_build=False))
            raise

    def _of_python(self, terms: Sequence[Any]) -> Any:
        total = reduce(self._combine, terms)
        if self._op == "mean":
            return total / len(terms)
        # A lone rank's bool is counted too.
        return int(total) if type(total) is bool and self._op in ("sum", "prod") else total

    def _of_any(self, terms: Sequence[Any]) -> Any:
        if not any(isinstance(term, np.generic) for term in terms):
            return self._of_python(terms)
        dtype = _common_dtype(terms)
        plain = [term.item() if isinstance(term, np.generic) else term for term in terms]
        with np.errstate(all="ignore"):
            if self._op == "mean":  # In Python's types, the sum cannot overflow a narrow dtype.
                return (np.float64 if _is_integral(dtype) else dtype.type)(self._of_python(plain))
            if not _is_integral(dtype) or int not in map(type, terms):
                return reduce(self._ufunc, map(dtype.type, terms))
            # NumPy's integers wrap around, but Python's must not.
            exact = self._of_python(plain)
            total = np.array(exact).astype(dtype)[()]
        if int(total) != exact:
            raise OverflowError(f"the result is beyond the range of {dtype}, which a rank has here")
        return total


def _is_integral(dtype: np.dtype[Any]) -> bool:
    """Its `kind` does not tell for those of ml_dtypes."""
    return is_defined("xor", dtype_name(dtype))


def _common_dtype(terms: Sequence[Any]) -> np.dtype[Any]:
    """A Python number takes the dtype of NumPy's, unless that is of a lower kind."""
    dtypes = [*dict.fromkeys(term.dtype for term in terms if isinstance(term, np.generic))]
    try:
        dtype = np.result_type(*dtypes)
    except TypeError:  # As for bfloat16 and float16.
        dtype = np.result_type(*(np.result_type(one, np.float32) for one in dtypes))
    kinds = {*map(type, terms)}
    if complex in kinds:
        return np.result_type(dtype, np.complex128 if _is_integral(dtype) else np.complex64)
    if float in kinds and _is_integral(dtype):
        return np.dtype(np.float64)
    return np.dtype(np.int64) if int in kinds and dtype.kind == "b" else dtype
