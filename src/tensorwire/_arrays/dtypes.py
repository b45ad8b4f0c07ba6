"""The names under which dtypes travel. Reading one never runs or imports what a peer chose."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

# Torch has these and NumPy does not. Without torch they arrive as opaque elements.
_TORCH_ONLY = {"complex32": "V4", "float4_e2m1fn_x2": "V1"}


def dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        raise TypeError(
            f"an array of dtype {dtype} holds Python objects, and nothing is ever pickled"
        )
    return _name(dtype)


@lru_cache(maxsize=256)
def _name(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None:
        return json.dumps(_fields(dtype))
    if dtype.isbuiltin == 2:  # Registered by another package.
        if numpy_dtype(dtype.name) != dtype:
            raise TypeError(f"dtype {dtype} is not one of NumPy's or ml_dtypes'")
        return dtype.name
    return dtype.name if dtype.isnative and dtype.kind in "biufcmM" else dtype.str


def _fields(dtype: np.dtype[Any]) -> dict[str, Any]:
    assert dtype.names is not None and dtype.fields is not None
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [(_name(field[0].base), field[0].shape) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }


@lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype = _parse(name)
    except (TypeError, ValueError, LookupError, RecursionError, OverflowError, SyntaxError):
        raise TypeError(f"dtype {name[:80]!r} is not known to NumPy or ml_dtypes") from None
    if dtype.hasobject:
        raise TypeError(f"dtype {name[:80]!r} holds Python objects")
    return dtype


def _parse(name: str) -> np.dtype[Any]:
    if name.startswith("{"):
        fields = json.loads(name)
        fields["formats"] = [(_parse(str(base)), tuple(shape)) for base, shape in fields["formats"]]
        structured: np.dtype[Any] = np.dtype(fields)
        return structured
    try:
        return np.dtype(_TORCH_ONLY.get(name, name))
    except TypeError:
        import ml_dtypes  # noqa: F401  (importing it teaches NumPy its names)

        return np.dtype(name)
