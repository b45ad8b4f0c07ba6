"""Arrays over raw addresses."""

import operator
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from tensorwire.compat.pygloo._enums import dtype_name
from tensorwire.lowlevel import Array

_FIRST_MAPPABLE = 4096
_ADDRESS_SPACE = 1 << 57


# Making a view takes longer than sending a small message. A view owns nothing and only says where
# to look, so it is right for whatever lies at that address later.
@lru_cache(maxsize=4096, typed=True)
def view(address: int, count: int, datatype: object) -> Array:
    dtype = np.dtype(dtype_name(datatype))
    address, count = operator.index(address), operator.index(count)
    if count < 0:
        raise ValueError(f"a size cannot be negative, but is {count}")
    if count == 0:  # An empty tensor's address may well be null.
        return np.empty(0, dtype)
    if address == 0:
        raise ValueError("a buffer's address is null")
    if not _FIRST_MAPPABLE <= address <= _ADDRESS_SPACE - count * dtype.itemsize:
        raise ValueError(f"no buffer of {count} {dtype} can lie at the address {address:#x}")
    interface = {"version": 3, "data": (address, False), "shape": (count,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def filled(target: int, source: int, count: int, datatype: object) -> Array:
    """The view of `target`, once it holds what `source` does."""
    out = view(target, count, datatype)
    if source != target:
        out[:] = view(source, count, datatype)
    return out
