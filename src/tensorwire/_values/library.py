"""Which library an array belongs to, and the form in which the native module takes one."""

import enum
from typing import Any, NamedTuple


class Library(enum.IntEnum):
    """These numbers travel in messages."""

    NUMPY = 0
    TORCH = 1
    NUMPY_SCALAR = 2
    JAX = 3
    PADDLE = 4
    TORCH_CUDA = 5
    CUPY = 6


class Exported(NamedTuple):
    carrier: object
    """A NumPy array with the same memory, shape and item size, or a DLPack capsule."""
    library: Library
    dtype: str = ""
    """Its name. A capsule says that itself."""
    versioned: object = None
    """The torch tensor whose version a receive must bump."""
    mirrored: Any = None
    """For an array on a GPU: that GPU, the array, and the bytes that carry it on the host."""
