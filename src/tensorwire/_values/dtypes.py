"""The names under which dtypes travel. Reading one never runs or imports what a peer chose."""

import contextlib
import json
from functools import lru_cache
from typing import Any

import numpy as np

from tensorwire._base.importing import load

# Torch has these. Where neither torch nor ml_dtypes does, they arrive as opaque elements.
_OPAQUE = {"complex32": "V4", "bcomplex32": "V4", "bits16": "V2"} | dict.fromkeys(
    ["float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)],
    "V1",
)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name under which a NumPy dtype travels. Raises TypeError for one that cannot."""
    if dtype.hasobject:
        raise TypeError(
            f"an array of dtype {dtype} holds Python objects, and nothing is ever pickled"
        )
    try:
        return _checked_name(dtype)
    except SystemError as error:  # NumPy returns a dtype's hash even if it ran out of memory.
        if isinstance(error.__cause__, MemoryError):
            raise MemoryError from None
        raise


@lru_cache(maxsize=256)
def _checked_name(dtype: np.dtype[Any]) -> str:
    """A dtype that its name does not bring back is refused here, before anything is sent."""
    with contextlib.suppress(TypeError):
        if numpy_dtype(name := _name(dtype)) == dtype:
            return name
    raise TypeError(f"dtype {dtype} cannot travel: it is not one of NumPy's or ml_dtypes'")


def _name(dtype: np.dtype[Any]) -> str:
    if dtype.subdtype is not None:
        return json.dumps([_name(dtype.base), dtype.shape])
    if dtype.names is not None and dtype.kind == "V":
        return json.dumps(_fields(dtype))
    by_name = dtype.isbuiltin == 2 or dtype.kind in "biufcmM"  # 2: registered by another package
    return dtype.name if dtype.isnative and by_name else dtype.str


def _fields(dtype: np.dtype[Any]) -> dict[str, Any]:
    assert dtype.names is not None and dtype.fields is not None
    fields = [dtype.fields[name] for name in dtype.names]
    titles = [field[2] if len(field) > 2 else None for field in fields]
    return {
        "names": dtype.names,
        "formats": [_name(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    } | ({} if titles == [None] * len(titles) else {"titles": titles})


@lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The inverse of `dtype_name`. It also knows the names of ml_dtypes, such as "bfloat16"."""
    try:
        dtype = _parse(name)
    except (TypeError, ValueError, LookupError, RecursionError, OverflowError, SyntaxError):
        raise TypeError(f"dtype {name[:80]!r} is not known to NumPy or ml_dtypes") from None
    if dtype.hasobject:
        raise TypeError(f"dtype {name[:80]!r} holds Python objects")
    return dtype


def _parse(name: str) -> np.dtype[Any]:
    if name.startswith("["):
        base, shape = json.loads(name)
        return np.dtype((_parse(str(base)), tuple(shape)))
    if name.startswith("{"):
        fields = json.loads(name)
        fields["formats"] = [_parse(str(part)) for part in fields["formats"]]
        structured: np.dtype[Any] = np.dtype(fields)
        return structured
    try:
        return np.dtype(name)
    except TypeError:
        load("ml_dtypes")  # Importing it teaches NumPy its names.
        return np.dtype(name if name in np.sctypeDict else _OPAQUE.get(name, name))
