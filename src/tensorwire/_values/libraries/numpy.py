"""NumPy's arrays and scalars. The native module handles the common arrays by itself."""

from typing import Any

import numpy as np

from tensorwire import _core
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.library import Array, Exported, Library, is_instance


class Numpy(Library):
    number, name = _core.NUMPY_NUMBER, "numpy"
    shares_memory = True

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def export(self, array: Any, for_writing: bool) -> Exported:
        if is_instance(array, "numpy.ma", "MaskedArray"):
            raise TypeError("a masked array would lose its mask; send its data and mask separately")
        if for_writing and _skips_fields(array):
            raise ValueError(
                "the array is a view of some of the fields, and filling it would change the others"
            )
        return Exported(array, self.number, dtype_name(array.dtype))

    def memory_owner(self, array: Any) -> object:
        return array


class NumpyScalar(Library):
    number, name = 2, "scalar"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.generic)

    def export(self, scalar: Any, for_writing: bool) -> Exported:
        if for_writing:
            raise TypeError("a NumPy scalar is immutable; use a 0-d array")
        array = np.asarray(scalar)
        return Exported(array, self.number, dtype_name(array.dtype))

    def adopt(self, array: Array) -> Any:
        return array[()]


def _skips_fields(array: Array) -> bool:
    """As `records[["x", "z"]]` does, whose padding is the field "y"."""
    if array.dtype.names is None or not isinstance(array.base, np.ndarray):
        return False
    used = sum(array.dtype[name].itemsize for name in array.dtype.names)
    whole = array.base.dtype
    return used < array.itemsize == whole.itemsize and {*array.dtype.names} < {*(whole.names or ())}
