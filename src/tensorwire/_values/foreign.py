"""Arrays of other libraries: JAX's, Paddle's, and any through DLPack.

JAX and Paddle are imported only to receive one of their arrays.
"""

import contextlib
import sys
from typing import Any

from numpy.typing import NDArray

from tensorwire._base.importing import installed
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.library import Exported, Library

# DLPack's devices whose memory the host can read: the CPU's own, and what CUDA or ROCm pinned.
_HOST_DEVICES = (1, 3, 11)


def library_of(value: object) -> Library:
    if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
        return Library.JAX
    if isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ())):
        return Library.PADDLE
    return Library.NUMPY


def export(value: Any, for_writing: bool) -> Exported | None:
    library = library_of(value)
    if library == Library.JAX:
        return _export_jax(value, for_writing)
    if library == Library.PADDLE:
        return _export_paddle(value, for_writing)
    if not hasattr(type(value), "__dlpack__"):
        return None
    return Exported(_capsule(value, may_copy=not for_writing), library)


def adopt(array: NDArray[Any], library: int) -> Any:
    """Turn a new array into one of `library`. It stays NumPy's if that is missing or cannot."""
    if library == Library.JAX and (jax := installed("jax")):
        return _to_jax(jax, array)
    if library == Library.PADDLE and (dtype := paddle_dtype(array.dtype.name)) is not None:
        return _to_paddle(installed("paddle"), array, dtype)
    return array


def paddle_dtype(name: str) -> Any:
    paddle = installed("paddle")
    dtype = paddle and vars(paddle).get(name)  # Not getattr: a peer chose this name.
    return dtype if paddle and isinstance(dtype, paddle.dtype) else None


def _capsule(value: Any, may_copy: bool = True) -> object:
    kind = type(value).__name__
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError(f"this {kind} is on a device, and only host memory can travel")
    try:
        if not may_copy:
            with contextlib.suppress(TypeError):  # It predates `copy`.
                return value.__dlpack__(max_version=(1, 0), copy=False)
        with contextlib.suppress(TypeError):  # It predates versioned capsules.
            return value.__dlpack__(max_version=(1, 0))
        return value.__dlpack__()
    except BufferError as error:
        how = "through DLPack" if may_copy else "through DLPack without a copy, so not filled"
        raise TypeError(f"this {kind} cannot be exported {how}: {error}") from None


def _export_jax(array: Any, for_writing: bool) -> Exported:
    """Not through DLPack, which has neither the 4-bit dtypes nor sharded arrays."""
    jax = sys.modules["jax"]
    if for_writing:
        raise TypeError("a JAX array is immutable; use recv(), or numpy.array(x) as the buffer")
    if isinstance(array, jax.core.Tracer):
        raise TypeError("a traced JAX array has no data; send it outside jit, grad and vmap")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError("a JAX random key would lose its kind; use jax.random.key_data()")
    if array.is_deleted():
        raise ValueError("this JAX array was deleted or donated")
    if any(device.platform != "cpu" for device in array.devices()):
        raise TypeError("this JAX array is on a device, and only host memory can travel")
    host = array.__array__()
    return Exported(host, Library.JAX, dtype_name(host.dtype))


def _to_jax(jax: Any, array: NDArray[Any]) -> Any:
    # By default JAX would silently cut 64-bit numbers down to 32.
    keeping_width = getattr(jax, "enable_x64", contextlib.nullcontext)(True)
    with keeping_width, jax.default_device("cpu"):
        built = jax.device_put(array, may_alias=True)
    return built if built.dtype == array.dtype else array


def _export_paddle(tensor: Any, for_writing: bool) -> Exported:
    if not tensor.is_dense() or tensor.is_dist():
        raise TypeError("a sparse or distributed Paddle tensor is not an array; use a dense one")
    if not tensor._is_initialized() and 0 not in tensor.shape:
        raise TypeError("this Paddle tensor has no data")
    # Paddle refuses to export a tensor that has gradients. Its detached twin shares the memory.
    capsule = _capsule(tensor if tensor.stop_gradient else tensor.detach())
    if for_writing:
        tensor._bump_inplace_version()
    return Exported(capsule, Library.PADDLE)


def _to_paddle(paddle: Any, array: NDArray[Any], dtype: Any) -> Any:
    if array.dtype.isbuiltin != 2:
        return paddle.from_dlpack(array)
    # NumPy cannot export the dtypes of ml_dtypes, so they cross as integers.
    integers = paddle.from_dlpack(array.reshape(-1).view(f"i{array.itemsize}"))
    return integers.view(dtype).reshape(array.shape)
