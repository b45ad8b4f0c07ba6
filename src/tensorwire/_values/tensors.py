"""Torch tensors. Torch is imported only to receive one."""

import sys
from typing import Any

import numpy as np

from tensorwire._base.importing import installed
from tensorwire._values import torch_layout
from tensorwire._values.library import Exported, Library


def torch_api(import_it: bool) -> tuple[object, ...] | None:
    """What the native module needs of torch, in the order of its `TorchApi`."""
    torch = installed("torch") if import_it else sys.modules.get("torch")
    if torch is None or not hasattr(torch, "Tensor"):
        return None
    tensor = torch.Tensor
    return (
        tensor,
        torch.nn.Parameter,
        torch._C._increment_version,
        getattr(tensor, "__dlpack_c_exchange_api__", None),
        tensor.untyped_storage,
        sys.intern("dtype"),
        torch.int8,
        torch.uint8,
        torch.UntypedStorage,
        torch_layout.find(torch),
    )


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> Any:
    # Not getattr: torch imports some of its submodules on access, and a peer chose this name.
    return vars(sys.modules["torch"]).get(name)


def has_dtype(name: str) -> bool:
    return installed("torch") is not None and is_dtype(torch_dtype(name)) and not is_quantized(name)


def is_quantized(name: str) -> bool:
    """A tensor of such a dtype that lacks its scale crashes torch."""
    return name.startswith(("qint", "quint"))


def _refusal(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if tensor.is_nested:
        return "a nested tensor has no one shape; use its parts, from unbind()"
    if tensor.layout != torch.strided:
        return f"a sparse or opaque tensor ({tensor.layout}) is not an array; use to_dense()"
    if tensor.is_quantized:
        return "a quantized tensor would lose its scale; use dequantize() or int_repr()"
    if tensor.is_meta:
        return "a meta tensor has no data"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"the tensor is on the device {tensor.device}, not on the CPU or a CUDA GPU"
    return None


def checked(tensor: Any, for_writing: bool) -> Any:
    """The tensor that has the data. Raises for one that cannot travel."""
    if hasattr(type(tensor), "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if refusal := _refusal(tensor):
        raise TypeError(refusal)
    if for_writing and (tensor.is_conj() or tensor.is_neg()):
        raise ValueError("the tensor is a lazily conjugated or negated view of other memory")
    if tensor.is_cuda and tensor.numel() > 0:
        _Memory(tensor)
    return tensor


def export(tensor: Any) -> Exported:
    """`tensor` is `checked`, and on the CPU."""
    plain = tensor
    if tensor.is_conj() or tensor.is_neg():
        plain = tensor.detach().resolve_conj().resolve_neg()
    return Exported(_carrier(plain), Library.TORCH, dtype_name(tensor.dtype), tensor)


def _carrier(tensor: Any) -> np.ndarray[Any, Any]:
    """Not `numpy()`, which lacks some dtypes and stops the tensor from ever being resized."""
    itemsize, shape = tensor.element_size(), tuple(tensor.shape)
    if tensor.numel() == 0:
        return np.empty(shape, f"V{itemsize}")
    strides = [step * itemsize for step in tensor.stride()]
    return np.ndarray(shape, f"V{itemsize}", np.asarray(_Memory(tensor)), strides=strides)


def _extent(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.element_size() * (1 + sum((n - 1) * step for n, step in steps)))


class _Memory:
    """A tensor's bytes as NumPy sees them. It holds the storage, which the tensor may let go of."""

    def __init__(self, tensor: Any) -> None:
        offset, extent = tensor.storage_offset() * tensor.element_size(), _extent(tensor)
        try:
            self.storage = tensor.untyped_storage()
            start, room = self.storage.data_ptr(), self.storage.nbytes()
        except RuntimeError:
            start, room = 0, offset + extent
        if room < offset + extent:
            raise ValueError(
                "the tensor's storage was freed or shrunk, as FSDP does with parameters"
            )
        if start == 0:
            raise TypeError(
                f"this {type(tensor).__name__} has no memory of its own; "
                "use the plain tensor inside it, such as a DTensor's to_local()"
            )
        self.__array_interface__ = {
            "version": 3,
            "data": (start + offset, False),
            "shape": (extent,),
            "typestr": "|u1",
        }


def build(raw: np.ndarray[Any, Any], dtype: str, shape: tuple[int, ...]) -> object:
    torch = sys.modules["torch"]
    if raw.nbytes == 0:
        return torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
    return torch.frombuffer(raw, dtype=torch_dtype(dtype)).reshape(shape).detach()
