"""Putting a newly received array where it belongs."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorwire import _values
from tensorwire._base import errors
from tensorwire._values import gpus, tensors
from tensorwire._values.gpus import Bytes, Gpu
from tensorwire._values.library import Library
from tensorwire._values.staging import worker
from tensorwire._values.staging.copying import Copier
from tensorwire._values.staging.worker import Job

_ON_GPU = {
    Library.TORCH: Library.TORCH_CUDA,
    Library.TORCH_CUDA: Library.TORCH_CUDA,
    Library.CUPY: Library.CUPY,
}


class Placement(NamedTuple):
    kind: str = ""  # "cpu", "cuda", or empty for the kind of device that the array came from.
    number: int | None = None  # Of the GPU, if it is not the current one.
    stream: object = None


def placement(device: Any, stream: object) -> Placement:
    """Check a call's `device` and `stream`."""
    if stream is not None:
        gpus.stream_handle(stream)
    if device is None:
        return Placement(stream=stream)
    found = re.fullmatch(r"(cpu)(?::0)?|(cuda)(?::(\d{1,9}))?", _device_name(device), re.ASCII)
    if found is None:
        raise ValueError(f'device must be "cpu", "cuda" or one such as "cuda:1", not {device!r}')
    number = None if found[3] is None else int(found[3])
    libraries = Library.TORCH_CUDA, Library.CUPY
    if found[2] and not any(gpus.count(library) > (number or 0) for library in libraries):
        raise ValueError(f"device={device!r} is not a GPU that torch or CuPy can use here")
    return Placement(found[1] or found[2], number, stream)


def _device_name(device: Any) -> str:
    is_cupys = isinstance(device, getattr(sys.modules.get("cupy.cuda"), "Device", ()))
    if is_cupys:
        return f"cuda:{device.id}"
    if isinstance(device, int) and not isinstance(device, bool):
        return f"cuda:{device}"
    if isinstance(device, (str, getattr(sys.modules.get("torch"), "device", str))):
        return str(device)
    raise TypeError(f"device must be a str, a GPU's number, or a device object, not {device!r}")


def _gpu_for(library: int, dtype: str, where: Placement) -> Gpu | None:
    ours = _ON_GPU.get(library)  # type: ignore[call-overload]
    if ours is None or where.kind == "cpu" or (not where.kind and ours != library):
        return None
    if ours == Library.TORCH_CUDA and not tensors.has_dtype(dtype):
        return None
    if gpus.count(ours) > (where.number or 0):
        return gpus.current(ours) if where.number is None else gpus.gpu(ours, where.number)
    if where.kind:
        package = "CuPy" if ours == Library.CUPY else "torch"
        raise errors.Error(f"the value has an array of {package}'s, which cannot use that GPU")
    return None


def land(
    raw: Bytes, library: int, dtype: str, shape: tuple[int, ...], where: Placement | None
) -> object:
    """Make an array from its bytes. One on a GPU is whole when this returns."""
    where = where or Placement()
    gpu = _gpu_for(library, dtype, where)
    if gpu is None:
        return _values.build(raw, library, dtype, shape)
    element: Any = _values.dtype_of(library, dtype)
    if element.itemsize * math.prod(shape) != raw.size:
        raise TypeError(f"dtype {dtype} has another size here than at the sender")
    copier = Copier(where.stream)
    try:
        stream = copier.stream_on(gpu)
    except ValueError as error:  # A receive would take that for a value that cannot be built.
        raise errors.Error(f"{error}. The value can still be received.") from None
    array = gpu.empty(shape, dtype, stream)
    leaves = [copier.leaf(gpu, array, raw, 0)]
    # The allocator may hand out memory that earlier work on the stream has still to use.
    copier.mark_earlier_work()

    def job(is_off: Callable[[], bool]) -> Job:
        return copier.upload(leaves, lambda: (raw.size, True), is_off)

    worker.run(job, None, copier.wind_down)
    return array
