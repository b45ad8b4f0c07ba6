"""NCCL's calls, on arrays instead of pointers."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, SupportsIndex

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.cuda._session import CUPY, Call, Session, load_nccl
from tensorwire.lowlevel import DEFAULT, Deadline, Gpu, Library, Timeout, checked_rank

# NCCL's own numbers.
_DTYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "mean": 4}
_BYTE = _DTYPES["uint8"]
_PARTS_OF_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class _Operand(NamedTuple):
    gpu: Gpu
    array: Any
    dense: Any
    stream: Any
    is_foreign: bool  # The stream was given, so it may not be the one that the allocator knows.
    is_written: bool
    address: int
    nbytes: int
    handle: int  # Of the stream.


class _Batch(threading.local):
    pending: tuple[list[Call], list[_Operand]] | None = None


class NcclCommunicator:
    """NCCL among the members of `comm`, each on a GPU of its own: `device`, or the current one.

    Every member makes one, and closes it. The calls only enqueue, on `stream` or else the current
    stream of the array's library. They take CUDA tensors and CuPy arrays, with any strides. NCCL
    has no tags and compares nothing between ranks: calls must match in order, dtype and size.

    A first call to a peer, or of a kind of collective, also waits for the other side to call.
    When a member is lost or NCCL reports an error, it is aborted and every later call raises.
    """

    __module__ = "tensorwire.cuda"

    def __init__(self, comm: tw.Communicator, device: int | None = None) -> None:
        if not isinstance(comm, tw.Communicator):
            raise TypeError(f"comm must come from tw.init() or comm.group(), not {comm!r}")
        device = None if device is None else lowlevel.checked_integer("device", device, -math.inf)
        nccl, count = load_nccl(), CUPY.gpu_count()
        self.device = CUPY.current_gpu().index if device is None else device
        if not 0 <= self.device < count:
            raise ValueError(f"there is no GPU {device}: this process has GPUs 0 to {count - 1}")
        self.rank, self.size = comm.rank, comm.size
        self._comm = comm
        self._batch = _Batch()
        self._session = Session(nccl, comm, self.device)

    def send(self, x: object, dst: SupportsIndex, *, stream: object = None) -> None:
        """Send `x` to the matching `recv`. One to this rank must share a `group` with that."""
        peer, source = self._peer(dst), self._operand(x, stream, False)
        self._enqueue([_moving("send", source, peer)], [source])

    def recv(self, out: object, src: SupportsIndex, *, stream: object = None) -> None:
        """Fill `out` from the matching `send`."""
        peer, target = self._peer(src), self._operand(out, stream, True)
        self._enqueue([_moving("recv", target, peer)], [target])

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        """Enqueue the calls in this block as one, at its end, so that none waits for another.

        If the block raises, none is enqueued.
        """
        if self._batch.pending is not None:
            yield
            return
        self._batch.pending = [], []
        calls, operands = self._batch.pending
        try:
            yield
        finally:
            self._batch.pending = None
        self._enqueue(calls, operands)

    def broadcast(self, x: object, root: SupportsIndex = 0, *, stream: object = None) -> None:
        """Fill `x` with the root's."""
        root = checked_rank(root, self.size)
        it = self._operand(x, stream, root != self.rank)
        arguments = it.address, it.address, it.nbytes, _BYTE, root, it.handle
        self._enqueue([("broadcast", arguments)], [it])

    def all_reduce(self, x: object, op: str = "sum", *, stream: object = None) -> None:
        """Combine every rank's `x` in place. `op` is sum, prod, min, max or mean."""
        it = self._operand(x, stream, True)
        arguments = it.address, it.address, *_reducing(it, op), it.handle
        self._enqueue([("allReduce", arguments)], [it])

    def reduce(
        self, x: object, root: SupportsIndex = 0, op: str = "sum", *, stream: object = None
    ) -> None:
        """Combine every rank's `x` in the root's."""
        root = checked_rank(root, self.size)
        it = self._operand(x, stream, root == self.rank)
        arguments = it.address, it.address, *_reducing(it, op), root, it.handle
        self._enqueue([("reduce", arguments)], [it])

    def reduce_scatter(
        self, out: object, x: object, op: str = "sum", *, stream: object = None
    ) -> None:
        """Combine every rank's `x`, and put the rth of its equal parts in rank r's `out`."""
        target, source = self._operand(out, stream, True), self._operand(x, stream, False)
        _check_fit(source, target, self.size)
        arguments = source.address, target.address, *_reducing(target, op), target.handle
        self._enqueue([("reduceScatter", arguments)], [target, source])

    def all_gather(self, out: object, x: object, *, stream: object = None) -> None:
        """Put rank r's `x` in every rank's `out[r]`: a list, or one array of equal parts."""
        source = self._operand(x, stream, False)
        if isinstance(out, list | tuple):
            sources = dict.fromkeys(range(self.size), source)
            return self._exchange(self._parts(out, stream, True), sources)
        target = self._operand(out, stream, True)
        _check_fit(target, source, self.size)
        arguments = source.address, target.address, source.nbytes, _BYTE, source.handle
        self._enqueue([("allGather", arguments)], [target, source])

    def gather(
        self,
        out: Sequence[object] | None,
        x: object,
        root: SupportsIndex = 0,
        *,
        stream: object = None,
    ) -> None:
        """Put rank r's `x` in the root's `out[r]`. The others' `out` is ignored."""
        root = checked_rank(root, self.size)
        targets = self._parts(out, stream, True) if root == self.rank else {}
        self._exchange(targets, {root: self._operand(x, stream, False)})

    def scatter(
        self,
        out: object,
        parts: Sequence[object] | None,
        root: SupportsIndex = 0,
        *,
        stream: object = None,
    ) -> None:
        """Put the root's `parts[r]` in rank r's `out`. The others' `parts` is ignored."""
        root = checked_rank(root, self.size)
        sources = self._parts(parts, stream, False) if root == self.rank else {}
        self._exchange({root: self._operand(out, stream, True)}, sources)

    def all_to_all(
        self, out: Sequence[object], parts: Sequence[object], *, stream: object = None
    ) -> None:
        """Put rank s's `parts[r]` in rank r's `out[s]`."""
        self._exchange(self._parts(out, stream, True), self._parts(parts, stream, False))

    def synchronize(self, *, timeout: Timeout = DEFAULT) -> None:
        """Wait on the host for every call so far. Unlike a stream, this reports an abort."""
        self._session.synchronize(self._seconds(timeout))

    def barrier(self, *, timeout: Timeout = DEFAULT) -> None:
        """Wait on the host until every member has called this, and its calls have finished."""
        self._session.barrier(self._seconds(timeout))

    def close(self) -> None:
        """Wait for the calls so far and for the other members to close, up to the timeout."""
        self._session.close(after_exception=False)

    def abort(self) -> None:
        """Close at once, ending the calls under way. The other members then abort too."""
        self._session.close(after_exception=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._session.close(lowlevel.is_failure(error))

    def _seconds(self, timeout: Timeout) -> float | None:
        return Deadline(timeout, self._comm.timeout).seconds

    def _peer(self, rank: SupportsIndex) -> int:
        peer = (
            rank if type(rank) is int and 0 <= rank < self.size else checked_rank(rank, self.size)
        )
        if peer == self.rank and self._batch.pending is None:
            raise ValueError("a send to this rank and its recv must be in one `with group():`")
        return peer

    def _operand(self, array: Any, given: object, is_written: bool) -> _Operand:
        if library := Library.find(array):
            array = library.checked(array, is_written)
        if library is None or (gpu := library.gpu_of(array)) is None:
            what = "a CPU tensor" if library and library.name == "torch" else type(array).__name__
            raise TypeError(f"NCCL takes CUDA tensors and CuPy arrays, not {what}")
        if gpu.index != self.device:
            raise ValueError(f"the array is on GPU {gpu.index}, but NCCL is on GPU {self.device}")
        if given is not None or self._batch.pending:  # It is then kept beyond this call.
            array = gpu.alias(array)
        stream = gpu.stream(given)
        dense = gpu.dense(array, stream)
        if is_written and dense is not array and gpu.is_expanded(array):
            raise ValueError("the array is broadcast or expanded, so it cannot be written")
        place = gpu.address(dense), dense.nbytes, lowlevel.stream_handle(stream)
        return _Operand(gpu, array, dense, stream, given is not None, is_written, *place)

    def _parts(self, arrays: object, stream: object, is_written: bool) -> dict[int, _Operand]:
        if not isinstance(arrays, list | tuple):
            raise TypeError(f"expected a list of arrays, not {type(arrays).__name__}")
        if len(arrays) != self.size:
            raise ValueError(f"expected an array for each of {self.size} ranks, got {len(arrays)}")
        return {rank: self._operand(one, stream, is_written) for rank, one in enumerate(arrays)}

    def _exchange(self, targets: dict[int, _Operand], sources: dict[int, _Operand]) -> None:
        if self.rank in targets and self.rank in sources:
            _check_fit(targets[self.rank], sources[self.rank], 1)
        calls = [_moving("send", source, peer) for peer, source in sources.items()]
        calls += [_moving("recv", target, peer) for peer, target in targets.items()]
        self._enqueue(calls, [*sources.values(), *targets.values()])

    def _enqueue(self, calls: list[Call], operands: list[_Operand]) -> None:
        if pending := self._batch.pending:
            self._session.check()
            pending[0].extend(calls)
            pending[1].extend(operands)
            return
        self._session.issue(calls)
        foreign: dict[int, _Operand] = {}
        for one in operands:
            if one.is_written and one.dense is not one.array:
                one.gpu.assign(one.array, one.dense, one.stream)
            if one.is_foreign:
                foreign[one.handle] = one
            else:
                self._session.note_stream(one.handle, one.gpu, one.stream)
        for one in foreign.values():
            if lowlevel.is_capturing(one.handle):
                self._session.keep_for_a_graph(operands)
            else:
                self._session.keep(one.gpu.mark(one.stream), operands)


def _moving(method: str, it: _Operand, peer: int) -> Call:
    """As bytes, so that every dtype travels."""
    return method, (it.address, it.nbytes, _BYTE, peer, it.handle)


def _reducing(it: _Operand, op: str) -> tuple[int, int, int]:
    """NCCL's count, dtype and op."""
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, not {op!r}")
    dtype, count = it.gpu.dtype_name(it.array), math.prod(it.array.shape)
    if dtype in _PARTS_OF_COMPLEX and op in ("sum", "mean"):
        dtype, count = _PARTS_OF_COMPLEX[dtype], 2 * count
    elif dtype == "bool" and op != "mean":
        dtype, op = "uint8", {"sum": "max", "prod": "min"}.get(op, op)
    if dtype not in _DTYPES or (op == "mean" and "int" in dtype):
        raise TypeError(f"NCCL cannot take the {op} of {dtype}")
    return count, _DTYPES[dtype], _OPS[op]


def _check_fit(whole: _Operand, part: _Operand, parts: int) -> None:
    dtypes = whole.gpu.dtype_name(whole.array), part.gpu.dtype_name(part.array)
    if dtypes[0] != dtypes[1] or whole.nbytes != parts * part.nbytes:
        raise ValueError(
            f"{dtypes[0]}{list(whole.array.shape)} is not {parts} times "
            f"{dtypes[1]}{list(part.array.shape)}"
        )
    if whole.handle != part.handle:
        raise ValueError("the two arrays' libraries have different current streams; pass stream=")
