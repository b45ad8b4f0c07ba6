"""Putting a newly received array where it belongs."""

import re
from functools import partial
from typing import Any, NamedTuple

from tensorwire._base import errors
from tensorwire._values.gpus import Gpu, GpuLibrary, Mirror
from tensorwire._values.library import Bytes, Library, sized
from tensorwire._values.staging import worker
from tensorwire._values.staging.copying import Copier
from tensorwire._values.streams import stream_handle


class Placement(NamedTuple):
    kind: str = ""  # "cpu", "cuda", or empty for the kind of device that the array came from.
    number: int | None = None  # Of the GPU, if it is not the current one.
    stream: object = None


def placement(device: Any, stream: object) -> Placement:
    """Check a call's `device` and `stream`."""
    if stream is not None:
        stream_handle(stream)
    if device is None:
        return Placement(stream=stream)
    found = re.fullmatch(r"(cpu)(?::0)?|(cuda)(?::(\d{1,9}))?", _device_name(device), re.ASCII)
    if found is None:
        raise ValueError(f'device must be "cpu", "cuda" or one such as "cuda:1", not {device!r}')
    number = None if found[3] is None else int(found[3])
    if found[2] and not any(one.gpu_count() > (number or 0) for one in GpuLibrary.all()):
        titles = " or ".join(library.title for library in GpuLibrary.all())
        raise ValueError(f"device={device!r} is not a GPU that {titles} can use here")
    return Placement(found[1] or found[2], number, stream)


def _device_name(device: Any) -> str:
    if isinstance(device, int) and not isinstance(device, bool):
        return f"cuda:{device}"
    if isinstance(device, str):
        return str(device)
    for library in GpuLibrary.all():
        if name := library.device_name(device):
            return name
    raise TypeError(f"device must be a str, a GPU's number, or a device object, not {device!r}")


def _gpu_for(library: Library, dtype: str, where: Placement) -> Gpu | None:
    takers = (one for one in GpuLibrary.all() if library.number in (one.number, one.host_number))
    ours = next(takers, None)
    if ours is None or where.kind == "cpu" or (not where.kind and ours is not library):
        return None
    if not ours.can_hold(dtype):
        return None
    if ours.gpu_count() > (where.number or 0):
        return ours.current_gpu() if where.number is None else ours.gpu(where.number)
    if where.kind:
        raise errors.Error(f"the value has an array of {ours.title}'s, which cannot use that GPU")
    return None


def land(
    raw: Bytes, library: Library, dtype: str, shape: tuple[int, ...], where: Placement | None
) -> object:
    """Make an array from its bytes. One on a GPU is whole when this returns."""
    where = where or Placement()
    gpu = _gpu_for(library, dtype, where)
    if gpu is None:
        return library.build(raw, dtype, shape)
    sized(library.dtype(dtype), dtype, shape, raw)
    copier = Copier(where.stream)
    try:
        stream = copier.stream_on(gpu)
    except ValueError as error:  # A receive would take that for a value that cannot be built.
        raise errors.Error(f"{error}. The value can still be received.") from None
    array = gpu.empty(shape, dtype, stream)
    leaves = [copier.leaf(Mirror(gpu, array, raw), 0)]
    # The allocator may hand out memory that earlier work on the stream has still to use.
    copier.mark_earlier_work()
    job = partial(copier.upload, leaves, lambda: (raw.size, True))
    worker.run(job, None, copier.wind_down)
    return array
