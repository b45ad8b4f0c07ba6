"""Arrays of any library: to and from the native module, and to and from NumPy."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwire import _core
from tensorwire._values import libraries  # noqa: F401 (this defines them)
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.gpus import GpuLibrary
from tensorwire._values.library import Array, Bytes, Exported, Library
from tensorwire._values.taking import Take

if TYPE_CHECKING:
    from tensorwire._values.staging.landing import Placement


def is_array(value: object) -> bool:
    """Whether it is an array of any library, or a NumPy scalar."""
    return type(value) is np.ndarray or Library.find(value) is not None


def export(value: object, for_writing: bool) -> Exported | None:
    """Expose an array's memory, or return None if `value` is no array."""
    if type(value) is Take:
        return value._export(for_writing)
    library = Library.find(value)
    return library.export(value, for_writing) if library else None


def build(
    raw: Bytes, number: int, dtype: str, shape: tuple[int, ...], where: "Placement | None"
) -> Any:
    """Make an array of its own kind from its bytes, or a NumPy one if the library is missing."""
    library = Library.numbered(number)
    if where is None and not isinstance(library, GpuLibrary):
        return library.build(raw, dtype, shape)
    from tensorwire._values.staging.landing import land

    return land(raw, library, dtype, shape, where)


def dtype_of(number: int, dtype: str) -> object:
    return Library.numbered(number).dtype(dtype)


def to_numpy(array: Any) -> Array:
    """The same memory, where it is a NumPy array's or a CPU tensor's. Otherwise maybe a copy."""
    return array if type(array) is np.ndarray else Library.of(array).to_numpy(array)


def from_numpy(array: Array, library: Library) -> Any:
    """An array of `library` that takes over the memory, or NumPy's if that library is missing."""
    array = np.require(array, requirements=("C", "W", "A"))
    if library.number == _core.NUMPY_NUMBER:
        return array
    raw = array.reshape(-1).view(np.uint8)
    return build(raw, library.number, dtype_name(array.dtype), array.shape, None)


def copy_of(leaf: Any) -> Any:
    """A leaf that shares no memory with this one."""
    if type(leaf) is Take:
        return copy_of(leaf.gather())
    if isinstance(leaf, bytearray | set):
        return leaf.copy()
    if isinstance(leaf, memoryview):
        return leaf.tobytes()
    return from_numpy(to_numpy(leaf).copy(), Library.of(leaf)) if is_array(leaf) else leaf
