"""Computing on an array of any library with NumPy, and giving the result its kind back."""

from typing import Any, TypeAlias

import numpy as np

from tensorwire import _values
from tensorwire._values import foreign, gpus, tensors
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.library import Library

Array: TypeAlias = np.ndarray[Any, Any]


def is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) or hasattr(type(leaf), "__dlpack__")


def library_of(array: object) -> int:
    if isinstance(array, np.generic):
        return Library.NUMPY_SCALAR
    if gpus.holding(array):
        return Library.TORCH_CUDA if tensors.is_tensor(array) else Library.CUPY
    return Library.TORCH if tensors.is_tensor(array) else foreign.library_of(array)


def to_numpy(array: Any) -> Array:
    """The same memory, where it is a NumPy array's or a CPU tensor's. Otherwise maybe a copy."""
    if type(array) is np.ndarray:
        return array
    if gpus.holding(array):
        array = array.detach().cpu() if tensors.is_tensor(array) else array.get()
    exported = _values.export(array, False)
    assert exported is not None
    if isinstance(exported.carrier, np.ndarray):
        return np.asarray(exported.carrier).view(_values.numpy_dtype(exported.dtype))
    if exported.library == Library.PADDLE:  # Its bfloat16 comes out as uint16.
        name = str(array.dtype).removeprefix("paddle.")
        return np.asarray(array.numpy()).view(_values.numpy_dtype(name))
    return np.from_dlpack(array)


def from_numpy(array: Array, library: int) -> Any:
    """An array of `library` that takes over the memory, or NumPy's if that library is missing."""
    array = np.require(array, requirements=("C", "W", "A"))
    if library == Library.NUMPY:
        return array
    raw = array.reshape(-1).view(np.uint8)
    if library in (Library.TORCH_CUDA, Library.CUPY):
        from tensorwire._values.staging.landing import land

        return land(raw, library, dtype_name(array.dtype), array.shape, None)
    return _values.build(raw, library, dtype_name(array.dtype), array.shape)


def copy_of(leaf: Any) -> Any:
    """A leaf that shares no memory with this one."""
    return from_numpy(to_numpy(leaf).copy(), library_of(leaf)) if is_array(leaf) else leaf
