"""Paddle's tensors, on the CPU."""

import sys
from typing import Any

import numpy as np

from tensorwire._base.importing import installed
from tensorwire._values.dtypes import numpy_dtype
from tensorwire._values.libraries.dlpack import capsule_of
from tensorwire._values.library import Array, Exported, Library, is_instance


class Paddle(Library):
    number, name = 4, "paddle"

    def owns(self, value: object) -> bool:
        return is_instance(value, "paddle", "Tensor")

    def export(self, tensor: Any, for_writing: bool) -> Exported:
        if not tensor.is_dense() or tensor.is_dist():
            raise TypeError(
                "a sparse or distributed Paddle tensor is not an array; use a dense one"
            )
        if not tensor._is_initialized() and 0 not in tensor.shape:
            raise TypeError("this Paddle tensor has no data")
        # Paddle refuses to export a tensor that has gradients. Its detached twin shares the memory.
        capsule = capsule_of(tensor if tensor.stop_gradient else tensor.detach())
        if for_writing:
            tensor._bump_inplace_version()
        return Exported(capsule, self.number)

    def adopt(self, array: Array) -> Any:
        if (dtype := _paddle_dtype(array.dtype.name)) is None:
            return array
        paddle = sys.modules["paddle"]
        if array.dtype.isbuiltin != 2:
            return paddle.from_dlpack(array)
        # NumPy cannot export the dtypes of ml_dtypes, so they cross as integers.
        integers = paddle.from_dlpack(array.reshape(-1).view(f"i{array.itemsize}"))
        return integers.view(dtype).reshape(array.shape)

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name) if (own := _paddle_dtype(name)) is None else own

    def to_numpy(self, tensor: Any) -> Array:
        self.export(tensor, False)  # For its checks.
        dtype = numpy_dtype(str(tensor.dtype).removeprefix("paddle."))
        return np.asarray(tensor.numpy()).view(dtype)  # Its bfloat16 comes out as uint16.


def _paddle_dtype(name: str) -> Any:
    paddle = installed("paddle")
    dtype = paddle and vars(paddle).get(name)  # Not getattr: a peer chose this name.
    return dtype if paddle and isinstance(dtype, paddle.dtype) else None
