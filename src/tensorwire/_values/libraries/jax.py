"""JAX's arrays, on the CPU."""

import contextlib
import sys
from typing import Any

from tensorwire._base.importing import installed
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.library import Array, Exported, Library, is_instance


class Jax(Library):
    number, name = 3, "jax"

    def owns(self, value: object) -> bool:
        return is_instance(value, "jax", "Array")

    def export(self, array: Any, for_writing: bool) -> Exported:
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
        return Exported(host, self.number, dtype_name(host.dtype))

    def adopt(self, array: Array) -> Any:
        if not (jax := installed("jax")):
            return array
        # By default JAX would silently cut 64-bit numbers down to 32.
        keeping_width = getattr(jax, "enable_x64", contextlib.nullcontext)(True)
        with keeping_width, jax.default_device("cpu"):
            built = jax.device_put(array, may_alias=True)
        return built if built.dtype == array.dtype else array
