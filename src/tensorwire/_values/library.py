"""What the rest of the package asks of an array library. `libraries` has a subclass for each."""

import math
import sys
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwire import _core
from tensorwire._values.dtypes import numpy_dtype

if TYPE_CHECKING:
    from tensorwire._values.gpus import Gpu, Mirror

Array: TypeAlias = np.ndarray[Any, Any]
"""A NumPy array of any dtype."""
Bytes = NDArray[np.uint8]

_Capsule = type(np.empty(0).__array_struct__)  # The base of a large array that was received.
# No library is asked about these. By identity, since not every class can be hashed.
_NO_ARRAYS = {*map(id, [bool, bytes, dict, float, int, list, str, tuple, type(None), _Capsule])}
_libraries: list["Library"] = []  # In the order in which they are asked.
_by_number: dict[int, "Library"] = {}


class Picks(NamedTuple):
    """Which slices of an array a `tw.take` stands for."""

    axis: int
    indices: NDArray[np.int64]  # Flat, and none is negative.
    shape: NDArray[np.int64]  # Of the slices together.


class Exported(NamedTuple):
    """An array as the native module takes it."""

    carrier: object  # A NumPy array with the same memory, shape and item size, or a DLPack capsule.
    library: int
    dtype: str = ""  # A capsule says that itself.
    versioned: object = None  # The torch tensor whose version a receive must bump.
    mirror: "Mirror | None" = None  # For an array on a GPU, whose carrier only stands in for it.
    picks: Picks | None = None  # If only some of the carrier is meant.


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module, since until then it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Library:
    """One kind of array, such as NumPy's or torch's. It is imported only to receive an array."""

    number: ClassVar[int]  # From 0 to 255. It travels, so it must never change or be reused.
    name: ClassVar[str]  # Nor must this, which checkpoints record.
    saved_as: ClassVar[str | None] = None  # The name that they record instead, if any.
    shares_memory: ClassVar[bool] = False  # A write to what `to_numpy` gives changes the array.
    is_last_resort: ClassVar[bool] = False  # It only sends, under the number of another.

    def __init_subclass__(cls) -> None:
        if "number" in vars(cls):
            library = cls()
            if not cls.is_last_resort and _by_number.setdefault(cls.number, library) != library:
                raise ValueError(f"{cls.name} has the number of {_by_number[cls.number].name}")
            _libraries.append(library)
            _libraries.sort(key=lambda one: (one.is_last_resort, one.number))

    @classmethod
    def all(cls) -> list[Self]:
        return [library for library in _libraries if isinstance(library, cls)]

    @classmethod
    def named(cls, name: str) -> Self:
        """The one of this name, such as "torch"."""
        return {library.name: library for library in cls.all()}[name]

    @staticmethod
    def numbered(number: int) -> "Library":
        """The one with this `number`, or NumPy's for a number that only the peer knows."""
        return _by_number.get(number) or _by_number[_core.NUMPY_NUMBER]

    @staticmethod
    def find(value: object) -> "Library | None":
        """That of an array, or `None` if `value` is no array."""
        for library in () if id(type(value)) in _NO_ARRAYS else _libraries:
            if library.owns(value):
                return library
        return None

    @staticmethod
    def of(array: object) -> "Library":
        """That of an array, or `TypeError`."""
        if library := Library.find(array):
            return library
        raise TypeError(f"expected an array, not {type(array).__name__}")

    def owns(self, value: object) -> bool:
        raise NotImplementedError

    def export(self, array: Any, for_writing: bool) -> Exported:
        """Expose its memory. Raises TypeError or ValueError for one that cannot travel."""
        raise NotImplementedError

    def adopt(self, array: Array) -> Any:
        """Take over a new array. It stays as it is if the library is missing or cannot hold it."""
        return array

    # The rest suits most libraries as it is.

    def checked(self, array: Any, for_writing: bool) -> Any:
        """The array that has the data, if this one only wraps it. It may raise as `export` does."""
        return array

    def export_slices(self, array: Any, picks: Picks, for_writing: bool) -> Exported:
        return self.export(array, for_writing)._replace(picks=picks)

    def build(self, raw: Bytes, dtype: str, shape: tuple[int, ...]) -> Any:
        """Make an array on the host from its bytes."""
        return self.adopt(np.ndarray(shape, sized(numpy_dtype(dtype), dtype, shape, raw), raw))

    def dtype(self, name: str) -> Any:
        """The dtype that such an array has when it is received."""
        return numpy_dtype(name)

    def to_numpy(self, array: Any) -> Array:
        exported = self.export(array, False)
        if isinstance(exported.carrier, np.ndarray):
            return np.asarray(exported.carrier).view(numpy_dtype(exported.dtype))
        return np.from_dlpack(array)

    def empty_like(self, array: Any, shape: tuple[int, ...], stream: object) -> Any:
        """A contiguous array of the same dtype and device, to be filled and then adopted."""
        return np.empty(shape, numpy_dtype(_core.describe(array)[0]))

    def element(self, dtype: object) -> tuple[str, int] | None:
        """The name and size of a dtype for which `tw.empty` makes an array of this library."""
        return None

    def memory_owner(self, array: Any) -> object:
        """What lives as long as its memory does, or None if that is not known."""
        return None

    def gpu_of(self, array: Any) -> "Gpu | None":
        return None


def sized(element: Any, dtype: str, shape: tuple[int, ...], raw: Bytes) -> Any:
    """`element`, if an array of them has as many bytes as the sender's had."""
    if element.itemsize * math.prod(shape) != raw.nbytes:
        raise TypeError(f"dtype {dtype} has another size here than at the sender")
    return element
