"""CUDA tensors for a torch that has none. Calls must also fit the real functions' signatures."""

import contextlib
import functools
import inspect
import math
import types

import torch
from support.simulator import gpu

_real_empty, _real_copy = torch.empty, torch.Tensor.copy_
_real_index_select = torch.index_select
_inner = torch._C.TensorBase  # Its methods see the host memory behind a tensor.
_CUDA = 1  # Among torch's types of device.
_FIRST_ID = 1001  # A stream's id is not its handle.


class Stream:
    def __init__(self, device=None, priority=0, **known):
        if known:
            assert torch.Stream(**known).device.type == "cuda"
            self._become(gpu.Stream.by_handle[known["stream_id"] - _FIRST_ID])
        else:
            self._become(gpu.Stream(gpu.current.device if device is None else device))

    def as_neutral(self):
        """What `torch.Stream("cuda")` and `torch.accelerator.current_stream()` return."""
        known = {"device_index": self.device.index, "device_type": _CUDA}
        return torch.Stream(stream_id=self.inner.handle + _FIRST_ID, **known)

    def _become(self, inner):
        self.inner = inner
        self.device = torch.device("cuda", inner.device)
        self.cuda_stream = max(inner.handle, 0)
        return self

    def synchronize(self):
        self.inner.synchronize()

    def record_event(self):
        return types.SimpleNamespace(query=self.inner.event())


def ExternalStream(stream_ptr, device=None):
    assert stream_ptr != 0, "torch would make a new stream"
    return object.__new__(Stream)._become(gpu.stream_of(stream_ptr))


def default_stream(device=None):
    return object.__new__(Stream)._become(gpu.default_streams[device])


def current_stream(device=None):
    device = gpu.current.device if device is None else device
    return gpu.current.streams.get(("torch", device)) or default_stream(device)


def set_device(device):
    gpu.current.device = device


def set_stream(stream):
    set_device(stream.device.index)
    gpu.current.streams["torch", stream.device.index] = stream


@contextlib.contextmanager
def device(device):
    before = gpu.current.device
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


@contextlib.contextmanager
def stream(stream):
    with device(stream.device.index):
        before = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def _viewing(name):
    def method(self, *args):
        return _wrap(self._block, getattr(_inner, name)(self, *args))

    return method


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    device = property(lambda self: torch.device("cuda", self._block.device))
    as_strided, conj, detach, view, __getitem__ = map(
        _viewing, ["as_strided", "conj", "detach", "view", "__getitem__"]
    )

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        _inner.data.__set__(self, other)
        self._block = other._block

    def data_ptr(self):
        return gpu.device_address(_inner.data_ptr(self))

    def clone(self, memory_format):
        assert memory_format == torch.contiguous_format
        return _copy(_empty(self.shape, dtype=self.dtype, device=self.device), self)

    def index_copy_(self, dim, index, source):
        _enqueue(_inner.index_copy_, self, dim, index, source)
        return self

    def cpu(self):
        current_stream(self.device.index).inner.synchronize()
        return _host(self).clone()

    def numpy(self):
        raise TypeError("a CUDA tensor's memory is not the host's")


def _wrap(block, host):
    tensor = host.as_subclass(CudaTensor)
    tensor._block = block
    return tensor


def _host(tensor):
    return _inner.data.__get__(tensor).as_subclass(torch.Tensor)


def _empty(*size, dtype=None, device=None, pin_memory=False, **others):
    if pin_memory:
        assert dtype == torch.uint8 and device == "cpu"
        return torch.from_numpy(gpu.pin(*size))
    if not str(device).startswith("cuda"):
        return _real_empty(*size, dtype=dtype, device=device, **others)
    (shape,) = size
    nbytes = math.prod(shape) * dtype.itemsize
    block = gpu.Block(nbytes, current_stream(torch.device(device).index).inner)
    if nbytes == 0:
        return _wrap(block, _real_empty(shape, dtype=dtype))
    return _wrap(block, torch.frombuffer(block.memory, dtype=dtype).view(shape))


def _copy(target, source, non_blocking=False):
    if not target.is_cuda and not source.is_cuda:
        return _real_copy(target, source, non_blocking)
    there, other = (target, source) if target.is_cuda else (source, target)
    queue = current_stream(there.device.index).inner
    _real_copy(_inner.as_strided(target, (0,), (1,)), _real_empty(0))  # Autograd may object.
    if other.is_cuda or not non_blocking:
        ends = _host(target), _host(source)
        queue.put(lambda: torch.inference_mode()(_real_copy)(*ends))
    else:
        assert there.is_contiguous() and other.is_contiguous() and there.nbytes == other.nbytes
        gpu.copy_with_host(queue, there.data_ptr(), other.data_ptr(), there.nbytes, target.is_cuda)
    if not other.is_cuda and not non_blocking:
        queue.synchronize()
    return target


def _index_select(input, dim, index, **options):
    if not input.is_cuda:
        return _real_index_select(input, dim, index, **options)
    out = options["out"]
    assert out.shape == (*input.shape[:dim], *index.shape, *input.shape[dim + 1 :])
    _enqueue(lambda out, *given: _real_index_select(*given, out=out), out, input, dim, index)
    return out


def _enqueue(kernel, *arguments):
    """On the current stream. Its tensors must be on the current device."""
    assert {one.device.index for one in arguments if torch.is_tensor(one)} == {gpu.current.device}
    hosts = [_host(one) if torch.is_tensor(one) else one for one in arguments]
    current_stream().inner.put(lambda: torch.inference_mode()(kernel)(*hosts))


def _fitting(real, stand_in):
    signature = inspect.signature(real)

    @functools.wraps(stand_in)
    def call(*args, **keywords):
        signature.bind(*args, **keywords)
        return stand_in(*args, **keywords)

    return call


def install():
    gpu.install_driver()
    cuda = torch.cuda
    Stream.__init__ = _fitting(cuda.Stream.__new__, Stream.__init__)
    Stream.record_event = _fitting(cuda.Stream.record_event, Stream.record_event)
    assert all(hasattr(cuda.Event, name) for name in ["query", "record"])
    stand_ins = {
        "is_available": lambda: True,
        "get_device_capability": lambda device: (9, 0),  # `dist.broadcast` asks.
        "device_count": lambda: gpu.COUNT,
        "current_device": lambda: gpu.current.device,
    }
    named = ExternalStream, current_stream, default_stream, device, set_device, set_stream, stream
    for name, stand_in in (stand_ins | {one.__name__: one for one in named}).items():
        setattr(cuda, name, _fitting(getattr(cuda, name), stand_in))
    cuda.Stream, torch.empty, torch.Tensor.copy_ = Stream, _empty, _copy
    torch.index_select = _index_select


class Arrays:
    """As `cupy.Arrays`."""

    kind = CudaTensor

    def empty(self, shape, dtype):
        dtype = getattr(torch, getattr(dtype, "name", dtype))
        return _empty(shape, dtype=dtype, device=f"cuda:{gpu.current.device}")

    def write(self, array, values, stream=None):
        host = _host(array)
        self.inner(stream).put(lambda: _real_copy(host, torch.tensor(values)))

    def peek(self, array):
        host = _host(array)
        return (host.float() if host.dtype == torch.bfloat16 else host).numpy().copy()

    def view(self, array, change):
        return _wrap(array._block, change(_host(array)))

    def index(self, array):
        return array.device.index

    def stream(self):
        return Stream()

    def use(self, stream):
        set_stream(stream)

    def inner(self, stream=None):
        return (stream or current_stream()).inner
