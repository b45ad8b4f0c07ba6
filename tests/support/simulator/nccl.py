"""CuPy's NCCL binding. Ranks exchange files, and a receive blocks its stream as a kernel would.

A first call to a peer, or a first collective, also blocks the host until the other side calls.
"""

import functools
import itertools
import os
import threading
import time
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
from support.simulator import gpu

DTYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
OPS = [np.add, np.multiply, np.maximum, np.minimum, np.add]
MEAN = 4


class State:
    folder = None  # The test sets it.
    id_type = bytes
    starts = threading.Event()  # Making a communicator blocks while this is clear.
    async_error = None
    call_error = None
    connect_error = None  # Ends a call that is waiting for its peer.
    looks = 0  # For an asynchronous error.
    inside = 0  # The threads that are blocked in a call.
    ended = []  # noqa: RUF012


State.starts.set()
_thread = threading.local()


class NcclError(RuntimeError):
    pass


def _error(result):
    """A number stands for a result that CuPy has no name for."""
    return KeyError(result) if isinstance(result, int) else NcclError(result)


def get_unique_id():
    return State.id_type(os.urandom(128))


def groupStart():
    _thread.group, _thread.awaited = [], []


def groupEnd():
    calls, _thread.group = _thread.group, None
    _block_until(_thread.awaited)
    for _, stream, work in sorted(calls, key=lambda call: call[0]):  # Sends go first.
        _launch(stream, work)


def _block_until(files):
    State.inside += 1
    try:
        while not all(file.exists() for file in files):
            if State.connect_error:
                raise _error(State.connect_error)
            time.sleep(0.002)
    finally:
        State.inside -= 1


def _launch(stream, work):
    gpu.stream_of(stream).put(work)
    gpu.stream_of(stream).mark()()  # Other ranks count on it.


def _enqueue(stream, work, order=1):
    if State.call_error:
        raise _error(State.call_error)
    if getattr(_thread, "group", None) is None:
        return _launch(stream, work)
    _thread.group.append((order, stream, work))


def _elements(address, count, datatype):
    dtype = np.dtype(DTYPES[datatype])
    return gpu.memory_at(address, count * dtype.itemsize).view(dtype)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert type(commId) is State.id_type and len(commId) == 128
        State.starts.wait()
        if State.call_error:
            raise _error(State.call_error)
        self._prefix = f"{State.folder}/nccl-{bytes(commId)[:8].hex()}"
        self._size, self._rank, self._over = ndev, rank, False
        self._numbers = defaultdict(itertools.count)

    def _file(self, *route):
        assert not self._over, "the communicator was freed"
        return Path("-".join(map(str, [self._prefix, *route, next(self._numbers[route])])))

    def _connect(self, ours, theirs):
        if State.call_error:
            raise _error(State.call_error)
        Path(f"{self._prefix}-called-{ours}").touch()
        files = [Path(f"{self._prefix}-called-{name}") for name in theirs]
        if getattr(_thread, "group", None) is None:
            return _block_until(files)
        _thread.awaited += files

    def _write(self, file, elements):
        elements.tofile(f"{file}.part")
        os.rename(f"{file}.part", file)

    def _read(self, file, like):
        while not file.exists():
            if self._over:
                return like
            time.sleep(0.001)
        elements = np.fromfile(file, like.dtype)
        assert elements.size == like.size
        return elements

    def _collective(self, source, stream, finish):
        self._connect(f"all-{self._rank}", [f"all-{rank}" for rank in range(self._size)])
        files = [self._file("all", rank) for rank in range(self._size)]

        def work():
            self._write(files[self._rank], source)
            finish([self._read(file, source) for file in files])

        _enqueue(stream, work)

    def _reduce(self, source, target, op, stream, first=0):
        def finish(terms):
            total = functools.reduce(OPS[op], terms)[first:][: target.size]
            target[:] = total / self._size if op == MEAN else total

        self._collective(source, stream, finish)

    def _check_peer(self, peer):
        assert peer != self._rank or getattr(_thread, "group", None) is not None

    def send(self, sendbuf, count, datatype, peer, stream):
        self._check_peer(peer)
        self._connect(f"send-{self._rank}-{peer}", [f"recv-{self._rank}-{peer}"])
        file, source = self._file(self._rank, peer, "out"), _elements(sendbuf, count, datatype)
        _enqueue(stream, lambda: self._write(str(file).replace("-out", ""), source), 0)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._check_peer(peer)
        self._connect(f"recv-{peer}-{self._rank}", [f"send-{peer}-{self._rank}"])
        file, target = self._file(peer, self._rank), _elements(recvbuf, count, datatype)
        _enqueue(stream, lambda: np.copyto(target, self._read(file, target)))

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        ends = _elements(sendbuf, count, datatype), _elements(recvbuf, count, datatype)
        self._reduce(*ends, op, stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        target = _elements(recvbuf, count if root == self._rank else 0, datatype)
        self._reduce(_elements(sendbuf, count, datatype), target, op, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        source = _elements(sendbuf, recvcount * self._size, datatype)
        target = _elements(recvbuf, recvcount, datatype)
        self._reduce(source, target, op, stream, self._rank * recvcount)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        source, target = _elements(sendbuff, count, datatype), _elements(recvbuff, count, datatype)
        self._collective(source, stream, lambda parts: np.copyto(target, parts[root]))

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        source = _elements(sendbuf, count, datatype)
        target = _elements(recvbuf, count * self._size, datatype)
        self._collective(source, stream, lambda parts: np.concatenate(parts, out=target))

    def check_async_error(self):
        assert not self._over, "the communicator was freed"
        State.looks += 1
        if State.async_error:
            raise _error(State.async_error)

    def abort(self):
        self._over = True
        State.ended.append("abort with a thread inside" if State.inside else "abort")

    def destroy(self):
        self._over = True
        State.ended.append("destroy")


def members(major):
    State.id_type = bytes if major >= 14 else tuple
    named = NcclCommunicator, NcclError, get_unique_id, groupEnd, groupStart
    return {member.__name__: member for member in named} | {"available": True}
