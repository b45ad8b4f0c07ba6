"""Torch's tensors on the CPU and on CUDA. The native module handles the common ones by itself."""

import importlib
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensorwire import _core
from tensorwire._base.importing import installed
from tensorwire._values import streams
from tensorwire._values.gpus import Gpu, GpuLibrary, IsDone
from tensorwire._values.libraries import torch_layout
from tensorwire._values.library import Array, Bytes, Exported, Library, Picks, is_instance

_QUANTIZED = ("qint", "quint")  # A tensor of such a dtype that lacks its scale crashes torch.
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}  # By size.


class Torch(Library):
    number, name = _core.TORCH_NUMBER, "torch"
    shares_memory = True

    def owns(self, value: Any) -> bool:
        return is_instance(value, "torch", "Tensor") and not value.is_cuda

    def checked(self, tensor: Any, for_writing: bool) -> Any:
        tensor = _awaited(tensor)
        _check_kind(tensor)
        if for_writing and (tensor.is_conj() or tensor.is_neg()):
            raise ValueError("the tensor is a lazily conjugated or negated view of other memory")
        if tensor.is_cuda and tensor.numel() > 0:
            _Memory(tensor)
        return tensor

    def export(self, tensor: Any, for_writing: bool) -> Exported:
        plain = tensor = self.checked(tensor, for_writing)
        if tensor.is_conj() or tensor.is_neg():
            plain = tensor.detach().resolve_conj().resolve_neg()
        return Exported(_carrier(plain), self.number, _dtype_name(tensor.dtype), tensor)

    def build(self, raw: Bytes, dtype: str, shape: tuple[int, ...]) -> Any:
        if not _has_dtype(dtype):
            return super().build(raw, dtype, shape)
        torch = sys.modules["torch"]
        if raw.nbytes == 0:
            return torch.empty(shape, dtype=_torch_dtype(dtype), device="cpu")
        return torch.frombuffer(raw, dtype=_torch_dtype(dtype)).reshape(shape).detach()

    def dtype(self, name: str) -> Any:
        return _torch_dtype(name) if _has_dtype(name) else super().dtype(name)

    def empty_like(self, tensor: Any, shape: tuple[int, ...], stream: object) -> Any:
        return tensor.new_empty(shape, requires_grad=False)

    def element(self, dtype: Any) -> tuple[str, int] | None:
        if not is_instance(dtype, "torch", "dtype"):
            return None
        if (name := _dtype_name(dtype)).startswith(_QUANTIZED):
            raise TypeError(f"a tensor of the quantized dtype {dtype} cannot travel")
        return name, dtype.itemsize

    def memory_owner(self, tensor: Any) -> object:
        return tensor.untyped_storage()


class TorchGpu(Gpu):
    def __init__(self, index: int) -> None:
        self.index = index
        self._torch = sys.modules["torch"]

    def stream(self, given: object) -> Any:
        cuda = self._torch.cuda
        if given is None:
            return cuda.current_stream(self.index)
        if streams.is_neutral(given):
            given = streams.as_cuda(given)
        if isinstance(given, cuda.Stream):
            streams.check_place(given.device.index, self.index)
            return given
        handle = streams.stream_handle(given)
        if handle in streams.DEFAULT_STREAMS:
            return cuda.default_stream(self.index)
        return cuda.ExternalStream(handle, device=self.index)

    def mark(self, stream: Any) -> IsDone:
        query: IsDone = stream.record_event().query
        return query

    def dtype_name(self, array: Any) -> str:
        return _dtype_name(array.dtype)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def strides(self, array: Any) -> Sequence[int]:
        return [step * array.element_size() for step in array.stride()]

    def alias(self, array: Any) -> Any:
        return array.detach()

    def empty(self, shape: tuple[int, ...], dtype: str, stream: Any) -> Any:
        with self._torch.cuda.stream(stream):
            kind = _torch_dtype(dtype)
            return self._torch.empty(shape, dtype=kind, device=f"cuda:{self.index}")

    def dense(self, array: Any, stream: Any) -> Any:
        if array.is_contiguous() and not array.is_conj() and not array.is_neg():
            return array
        copy = self.empty(tuple(array.shape), self.dtype_name(array), stream)
        self.assign(copy, array, stream)
        return copy

    def assign(self, array: Any, source: Any, stream: Any) -> None:
        # Only inference mode may write to every kind of tensor, and it records no gradient.
        with self._torch.cuda.stream(stream), self._torch.inference_mode():
            array.copy_(source, non_blocking=True)

    def pin(self, nbytes: int) -> Bytes:
        torch = self._torch
        with torch.cuda.device(self.index):
            pinned = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        memory: Bytes = pinned.numpy()
        return memory

    @cached_property
    def _own_stream(self) -> Any:
        # Torch deals its streams from a pool for each priority. Few programs use this one.
        return self._torch.cuda.Stream(device=self.index, priority=-1)

    def own_stream(self) -> Any:
        # Going back to the thread's first device afterwards would put a context on GPU 0.
        self._torch.cuda.set_device(self.index)
        streams.relax_capture_for_good()
        self._torch.cuda.set_stream(self._own_stream)
        return self._own_stream

    def gather(self, dense: Any, array: Any, axis: int, indices: Any) -> None:
        with self._torch.inference_mode():
            if not array.is_conj() and not array.is_neg():
                dense, array = _as_integers(dense), _as_integers(array)
            self._torch.index_select(array, axis, indices, out=dense)

    def scatter(self, array: Any, axis: int, indices: Any, dense: Any) -> None:
        with self._torch.inference_mode():
            _as_integers(array).index_copy_(axis, indices, _as_integers(dense))

    def download(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None:
        part = self._bytes(dense, offset, piece.size)
        self._torch.from_numpy(piece).copy_(part, non_blocking=True)

    def upload(self, dense: Any, offset: int, piece: Bytes, stream: Any) -> None:
        with self._torch.inference_mode():
            part = self._bytes(dense, offset, piece.size)
            part.copy_(self._torch.from_numpy(piece), non_blocking=True)

    def _bytes(self, dense: Any, offset: int, nbytes: int) -> Any:
        # `view(-1)` may keep the stride of a single element, which a view as bytes refuses.
        flat = dense.detach().as_strided((dense.numel(),), (1,))
        return flat.view(self._torch.uint8)[offset : offset + nbytes]


class TorchCuda(GpuLibrary, Torch):
    number, name, saved_as = 5, "torch.cuda", Torch.name
    shares_memory = False
    title, gpu_type, host_number = "torch", TorchGpu, Torch.number

    def owns(self, value: Any) -> bool:
        return is_instance(value, "torch", "Tensor") and value.is_cuda

    def _mirrored(self, array: Any, picks: Picks | None, for_writing: bool) -> Exported:
        tensor = self.checked(array, for_writing)
        return super()._mirrored(tensor, picks, for_writing)._replace(versioned=tensor)

    def to_numpy(self, tensor: Any) -> Array:
        return self.numbered(Torch.number).to_numpy(tensor.detach().cpu())

    def can_hold(self, dtype: str) -> bool:
        return _has_dtype(dtype)

    def gpu_of(self, tensor: Any) -> Gpu:
        return self.gpu(tensor.device.index)

    def current_gpu(self) -> Gpu:
        return self.gpu(sys.modules["torch"].cuda.current_device())

    def device_name(self, device: object) -> str | None:
        return str(device) if is_instance(device, "torch", "device") else None

    def _count_gpus(self) -> int:
        cuda = importlib.import_module("torch.cuda")
        return int(cuda.device_count()) if cuda.is_available() else 0


class TorchApi:
    """What the native module needs of torch."""

    def __init__(self, torch: Any) -> None:
        self.tensor_type: type = torch.Tensor
        self.parameter_type: type = torch.nn.Parameter
        self.storage_type: type = torch.UntypedStorage
        self.increment_version: object = torch._C._increment_version
        self.untyped_storage: object = torch.Tensor.untyped_storage
        # The capsule of DLPack's C interface, or None in older versions.
        self.exchange: object = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.int8: object = torch.int8
        self.uint8: object = torch.uint8
        self.layout: torch_layout.Offsets | None = torch_layout.find(torch)


def torch_api(import_it: bool) -> TorchApi | None:
    torch = installed("torch") if import_it else sys.modules.get("torch")
    return TorchApi(torch) if hasattr(torch, "Tensor") else None


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _torch_dtype(name: str) -> Any:
    # Not getattr: torch imports some of its submodules on access, and a peer chose this name.
    return vars(sys.modules["torch"]).get(name)


def _as_integers(tensor: Any) -> Any:
    """The same bits. Torch's indexing kernels lack some dtypes, such as float8."""
    name = _INTEGERS.get(tensor.element_size())
    return tensor if name is None else tensor.view(_torch_dtype(name))


def _has_dtype(name: str) -> bool:
    is_known = installed("torch") is not None and is_instance(_torch_dtype(name), "torch", "dtype")
    return is_known and not name.startswith(_QUANTIZED)


def plain_tensor(tensor: Any) -> Any:
    """The torch tensor that holds the data of this one, which may be a wrapper."""
    kind = sys.modules["torch"].Tensor
    if not isinstance(tensor, kind):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    tensor = _awaited(tensor)
    is_wrapper = type(tensor).__torch_dispatch__ is not kind.__torch_dispatch__
    if is_wrapper and tensor.numel() > 0 and not _storage_of(tensor)[1]:
        advice = ": pass its to_local()" if hasattr(tensor, "to_local") else ""
        raise TypeError(f"a {type(tensor).__name__} has no data of its own to transfer{advice}")
    return tensor


def _awaited(tensor: Any) -> Any:
    while hasattr(type(tensor), "trigger_wait"):  # The pending result of a functional collective.
        tensor = tensor.trigger_wait()
    return tensor


def _storage_of(tensor: Any) -> tuple[Any, int]:
    """It and its address, or None and 0 for a wrapper that has none."""
    try:
        storage = tensor.untyped_storage()
        return storage, storage.data_ptr()
    except RuntimeError:
        return None, 0


def _check_kind(tensor: Any) -> None:
    if tensor.is_nested:
        raise TypeError("a nested tensor has no one shape; use its parts, from unbind()")
    if (layout := tensor.layout) != sys.modules["torch"].strided:
        raise TypeError(f"a sparse or opaque tensor ({layout}) is not an array; use to_dense()")
    if tensor.is_quantized:
        raise TypeError("a quantized tensor would lose its scale; use dequantize() or int_repr()")
    if tensor.is_meta:
        raise TypeError("a meta tensor has no data")
    if (device := tensor.device).type not in ("cpu", "cuda"):
        raise TypeError(f"the tensor is on the device {device}, not on the CPU or a CUDA GPU")


def _carrier(tensor: Any) -> Array:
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
        self.storage, start = _storage_of(tensor)
        if self.storage is not None and self.storage.nbytes() < offset + extent:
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
