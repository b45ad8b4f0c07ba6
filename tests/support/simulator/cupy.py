"""The part of CuPy that the product may use. `make test-cupy` compares it with the real one."""

import math
import sys
import types

import numpy as np
from support.simulator import gpu, nccl


class Device:
    def __init__(self, device=None):
        self.id = gpu.current.device if device is None else device
        assert 0 <= self.id < gpu.COUNT

    def use(self):
        gpu.current.device = self.id

    def __enter__(self):
        self._before = gpu.current.device
        self.use()

    def __exit__(self, *_):
        gpu.current.device = self._before


class Stream:
    null = None

    def __init__(self, null=False, non_blocking=False):
        assert null or non_blocking, "it would wait for the null stream"
        self.ptr = 0 if null else gpu.Stream(gpu.current.device).handle
        self.device_id = -1 if null else gpu.current.device

    def use(self):
        assert self.device_id in (-1, gpu.current.device)
        gpu.current.streams["cupy", gpu.current.device] = self


class ExternalStream(Stream):
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id


def from_external(obj):
    version, handle = obj.__cuda_stream__()
    assert version == 0
    return ExternalStream(handle)


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    device = gpu.current.device if device_id == -1 else device_id
    return gpu.current.streams.get(("cupy", device), Stream.null)


def _current():
    return gpu.stream_of(get_current_stream().ptr)


_events = []


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device, self.ptr = gpu.current.device, len(_events)
        _events.append(self)

    def record(self, stream=None):
        assert gpu.stream_of(stream.ptr).device == self._device
        self._is_done = gpu.stream_of(stream.ptr).event()


def eventQuery(event):
    return gpu.kernel_error or (0 if _events[event]._is_done() else 600)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")


class ndarray:
    def __init__(self, block, elements):
        self._block, self._elements = block, elements

    shape = property(lambda self: self._elements.shape)
    strides = property(lambda self: self._elements.strides)
    dtype = property(lambda self: self._elements.dtype)
    nbytes = property(lambda self: self._elements.nbytes)
    flags = property(lambda self: self._elements.flags)
    device = property(lambda self: Device(self._block.device))

    @property
    def data(self):
        return types.SimpleNamespace(ptr=gpu.device_address(self._elements.ctypes.data))

    def get(self):
        _current().synchronize()
        return self._elements.copy()

    def __setitem__(self, slices, value):
        *whole, indices = slices
        assert {one._block.device for one in (self, indices, value)} == {gpu.current.device}
        target, places, source = self._elements, indices._elements, value._elements
        _current().put(lambda: target.__setitem__((*whole, places), source))


def empty(shape, dtype=float):
    block = gpu.Block(math.prod(shape) * np.dtype(dtype).itemsize, _current())
    return ndarray(block, np.ndarray(shape, dtype, block.memory))


def copyto(dst, src):
    assert dst._block.device == src._block.device == gpu.current.device
    ends = dst._elements, src._elements
    _current().put(lambda: np.copyto(*ends))


def take(a, indices, axis=None, out=None):
    assert {one._block.device for one in (a, indices, out)} == {gpu.current.device}
    arguments = a._elements, indices._elements, axis, out._elements
    _current().put(lambda: np.take(*arguments))


def ascontiguousarray(a):
    copy = empty(a.shape, a.dtype)
    copyto(copy, a)
    return copy


def alloc_pinned_memory(size):
    return gpu.pin(size)


def getDeviceCount():
    return gpu.COUNT


def getDevice():
    return gpu.current.device


CONSTANTS = {"memcpyHostToDevice": 1, "memcpyDeviceToHost": 2}


def memcpyAsync(dst, src, size, kind, stream):
    upload = kind == CONSTANTS["memcpyHostToDevice"]
    device, host = (dst, src) if upload else (src, dst)
    gpu.copy_with_host(gpu.stream_of(stream), device, host, size, upload)


def modules(major):
    """What each of CuPy's modules holds."""

    def named(*members):
        return {member.__name__: member for member in members}

    if major >= 14:
        Stream.from_external = staticmethod(from_external)
    cuda = named(Device, Event, Stream, alloc_pinned_memory, get_current_stream)
    runtime = named(CUDARuntimeError, eventQuery, getDevice, getDeviceCount, memcpyAsync)
    return {
        "cupy": named(ndarray, empty, copyto, take, ascontiguousarray),
        "cupy.cuda": cuda | (named(ExternalStream) if major < 14 else {}),
        "cupy.cuda.runtime": runtime | CONSTANTS,
        "cupy.cuda.nccl": nccl.members(major),
    }


def install(major=14):
    gpu.install_driver()
    for name, members in modules(major).items():
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


class Arrays:
    """What a test does with arrays, in the same words for each library."""

    kind = ndarray

    def empty(self, shape, dtype):
        return empty(shape, dtype)

    def write(self, array, values, stream=None):
        """Enqueue a kernel that fills `array`."""
        elements = array._elements
        self.inner(stream).put(lambda: np.copyto(elements, values))

    def peek(self, array):
        """What is in the memory now, whatever is still on any stream."""
        return array._elements.copy()

    def view(self, array, change):
        return ndarray(array._block, change(array._elements))

    def index(self, array):
        return array.device.id

    def stream(self):
        return Stream(non_blocking=True)

    def use(self, stream):
        stream.use()

    def inner(self, stream=None):
        return _current() if stream is None else gpu.stream_of(stream.ptr)
