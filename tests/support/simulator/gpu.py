"""Memory, streams and events."""

import contextlib
import ctypes
import itertools
import os
import random
import threading
import time
import traceback
import types
import weakref
from collections import defaultdict, deque

import numpy as np

COUNT = 2
_ON_DEVICE = 1 << 62  # No process can map an address with this bit.
_STALE, _REUSED = 0xEE, 0xDD
_RELAXED = 2

pinned = []  # All that was ever pinned.
faults = []  # While it has an exception, every copy raises that.
kernel_error = 0  # Once a kernel has crashed, CuPy's every query returns its status.
captures = []  # Those under way.
_backing = []  # Never freed, so that a use after free shows as wrong data.


class _Current(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}  # By library and device.
        self.capture_mode = 0  # Global: another thread's capture forbids this one to query events.


current = _Current()


class Stream:
    """Work runs a little after somebody has asked about it, and never before."""

    by_handle = {}  # noqa: RUF012
    _handles = itertools.count(16, 16)

    def __init__(self, device, handle=None):
        self.device, self.graph = device, None
        self.handle = next(self._handles) if handle is None else handle
        self.by_handle[self.handle] = self
        self._changed = threading.Condition()
        self._work = deque()
        self._put = self._wanted = self._finished = 0
        threading.Thread(target=self._run, daemon=True).start()

    @contextlib.contextmanager
    def capture(self):
        """Record a graph: a list of the work that is put on this stream meanwhile."""
        self.graph = graph = types.SimpleNamespace(work=[], is_spoilt=False)
        captures.append(graph)
        try:
            yield graph.work
        finally:
            captures.remove(graph)
            self.graph = None
        assert not graph.is_spoilt, "the capture was invalidated"

    def event(self):
        """As `mark`, but under CUDA's rules for querying an event."""
        was_captured, is_done = self.graph is not None, self.mark()

        def query():
            if was_captured or (captures and current.capture_mode != _RELAXED):
                for graph in captures:
                    graph.is_spoilt = True
                raise RuntimeError("operation not permitted when stream is capturing")
            return is_done()

        return query

    def put(self, work):
        if self.graph is not None:
            return self.graph.work.append(work)
        with self._changed:
            self._work.append(work)
            self._put += 1

    def mark(self):
        """Return a function that tells whether all the work so far has finished."""
        place = self._put

        def is_done():
            with self._changed:
                self._wanted = max(self._wanted, place)
                self._changed.notify_all()
                return self._finished >= place

        return is_done

    def synchronize(self):
        with self._changed:
            self._changed.wait_for(self.mark())

    def hold(self):
        """Stop here until the returned function is called."""
        gate = threading.Event()
        self.put(gate.wait)
        return gate.set

    def _run(self):
        delays = random.Random(self.handle)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._finished < self._wanted)
                work = self._work.popleft()
            time.sleep(delays.choice([0, 0, 0.0002, 0.002]))
            try:
                work()
            except Exception:
                traceback.print_exc()
                os._exit(1)
            with self._changed:
                self._finished += 1
                self._changed.notify_all()


class _DefaultStreams(defaultdict):
    def __missing__(self, device):
        return self.setdefault(device, Stream(device, -1 - device))


default_streams = _DefaultStreams()


def stream_of(handle):
    return Stream.by_handle[handle] if handle else default_streams[current.device]


class Block:
    """An allocation. Earlier and later work on its stream uses the memory for other things."""

    def __init__(self, nbytes, stream):
        self.device = stream.device
        self.memory = memory = np.full(nbytes + 16, _STALE, np.uint8)[:nbytes]
        _backing.append(memory)
        stream.put(lambda: memory.fill(_STALE))
        weakref.finalize(self, _reuse, memory, stream).atexit = False


def _reuse(memory, stream):
    stream.put(lambda: memory.fill(_REUSED))
    stream.mark()()


class _Driver:
    """libcuda, as ctypes shows it."""

    def cuThreadExchangeStreamCaptureMode(self, mode):
        current.capture_mode, mode[0] = mode[0], current.capture_mode
        return 0

    def cuStreamIsCapturing(self, stream, status):
        status[0] = stream_of(stream.value).graph is not None
        return 0


def install_driver():
    class Library(ctypes.CDLL):
        def __new__(cls, name, *args, **keywords):
            return _Driver() if name == "libcuda.so.1" else object.__new__(cls)

    ctypes.CDLL = Library


def device_address(host_address):
    return host_address | _ON_DEVICE


def memory_at(address, nbytes):
    assert address & _ON_DEVICE, "the address is not on the GPU"
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address ^ _ON_DEVICE), np.uint8)


def pin(nbytes):
    pinned.append(np.zeros(nbytes, np.uint8))
    return pinned[-1]


def copy_with_host(stream, device, host, nbytes, upload):
    """An asynchronous copy, which only pinned memory allows."""
    if faults:
        raise faults[0]
    (block,) = (one for one in pinned if 0 <= host - one.ctypes.data <= one.size - nbytes)
    ends = memory_at(device, nbytes), block[host - block.ctypes.data :][:nbytes]
    stream.put(lambda: np.copyto(*(ends if upload else ends[::-1])))
