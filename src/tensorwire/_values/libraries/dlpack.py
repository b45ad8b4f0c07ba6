"""Any other array that DLPack can export. It arrives as NumPy's."""

import contextlib
from typing import Any

from tensorwire import _core
from tensorwire._values.library import Exported, Library

# DLPack's devices whose memory the host can read: the CPU's own, and what CUDA or ROCm pinned.
_HOST_DEVICES = (1, 3, 11)


class DLPack(Library):
    number, name, saved_as, is_last_resort = _core.NUMPY_NUMBER, "dlpack", "numpy", True

    def owns(self, value: object) -> bool:
        return hasattr(type(value), "__dlpack__")

    def export(self, array: Any, for_writing: bool) -> Exported:
        return Exported(capsule_of(array, may_copy=not for_writing), self.number)


def capsule_of(value: Any, may_copy: bool = True) -> object:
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
