"""Arrays of other libraries, through DLPack."""

from typing import Any

from tensorwire._arrays.library import Exported, Library

# DLPack's devices whose memory the host can read: the CPU's own, and pinned memory.
_HOST_DEVICES = (1, 3)


def export(value: Any, for_writing: bool) -> Exported | None:
    if not hasattr(type(value), "__dlpack__"):
        return None
    kind = type(value).__name__
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError(f"this {kind} is on a device, and only host memory can travel")
    if for_writing and type(value).__module__.startswith("jax"):
        raise TypeError("a JAX array is immutable; use recv()")
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 0))
        except TypeError:  # It predates versioned capsules.
            capsule = value.__dlpack__()
    except BufferError as error:
        raise TypeError(f"this {kind} cannot be exported through DLPack: {error}") from None
    return Exported(capsule, Library.NUMPY)
