"""Copying between arrays on a GPU and their mirrors, through a bounded pool of pinned pieces.

A piece is taken only when its copy can start at once, on a stream that waits for nothing else.
So no piece ever waits for a peer or for the user's stream, and the pool cannot deadlock.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorwire import _settings
from tensorwire._arrays.gpus import Bytes, Gpu, IsDone
from tensorwire._staging.worker import Job, Wait

PIECES = 16  # In each pool.
_DEPTH = 4  # The most that one job has under way.

_making_pool = threading.Lock()
_pools: dict[Gpu, list[Bytes]] = {}  # The free pieces.
_piece_bytes: dict[Gpu, int] = {}


def _make_pool(gpu: Gpu) -> None:
    """All at once, because pinning memory may synchronise the whole GPU."""
    with _making_pool:
        if gpu not in _pools:
            size = max(_settings.PINNED_LIMIT.read() // PIECES, 1)
            pinned = gpu.pin(size * PIECES)
            _piece_bytes[gpu] = size
            _pools[gpu] = np.split(pinned, PIECES)


@dataclass
class Leaf:
    gpu: Gpu
    array: Any
    dense: Any
    mirror: Bytes
    offset: int  # In its message's payload.

    def spans(self) -> Iterator[slice]:
        size, nbytes = _piece_bytes[self.gpu], self.mirror.size
        return (slice(start, min(start + size, nbytes)) for start in range(0, nbytes, size))


class _Copy(NamedTuple):
    is_done: IsDone
    gpu: Gpu
    piece: Bytes | None
    then: Callable[[], object] | None


class Copier:
    """The copies of one call. It keeps the arrays alive, so that no allocator reuses them."""

    def __init__(self, stream: object) -> None:
        self._given_stream = stream
        self._streams: dict[Gpu, Any] = {}
        self._marks: list[tuple[Gpu, IsDone]] = []
        self._under_way: deque[_Copy] = deque()

    def stream_on(self, gpu: Gpu) -> Any:
        if gpu not in self._streams:
            self._streams[gpu] = gpu.stream(self._given_stream)
            _make_pool(gpu)
        return self._streams[gpu]

    def leaf(self, gpu: Gpu, array: Any, mirror: Bytes, offset: int) -> Leaf:
        return Leaf(gpu, array, gpu.dense(array, self.stream_on(gpu)), mirror, offset)

    def mark_earlier_work(self) -> None:
        """The last thing that the calling thread does. The staging thread does the rest."""
        self._marks = [(gpu, gpu.mark(stream)) for gpu, stream in self._streams.items()]

    def download(
        self, leaves: Sequence[Leaf], on_ready: Callable[[int], object], is_off: Callable[[], bool]
    ) -> Job:
        """`on_ready` is told how much of the payload has reached the mirrors."""
        for leaf in leaves:
            yield from self._after_earlier_work(is_off)
            for span in leaf.spans():
                if is_off():
                    break
                piece = yield from self._take(leaf.gpu)
                part = piece[: span.stop - span.start]
                then = partial(_keep, leaf, span, part, on_ready)
                with self._copying(leaf.gpu, piece, then) as stream:
                    leaf.gpu.download(leaf.dense, span.start, part, stream)
                yield Wait.TURN
        yield from self._drain()

    def upload(
        self,
        leaves: Sequence[Leaf],
        arrived: Callable[[], tuple[int, bool]],
        is_off: Callable[[], bool],
    ) -> Job:
        """`arrived` tells how much of the payload is in the mirrors, and whether that is all."""
        for leaf in leaves:
            for span in leaf.spans():
                nbytes = yield from self._until_arrived(leaf.offset + span.stop, arrived, is_off)
                yield from self._after_earlier_work(is_off)
                source = leaf.mirror[span][: max(nbytes - leaf.offset - span.start, 0)]
                if is_off() or not source.size:
                    break
                piece = yield from self._take(leaf.gpu)
                with self._copying(leaf.gpu, piece, None) as stream:
                    piece[: source.size] = source
                    leaf.gpu.upload(leaf.dense, span.start, piece[: source.size], stream)
                yield Wait.TURN
            if leaf.dense is not leaf.array and not is_off():
                with self._copying(leaf.gpu, None, None) as stream:
                    leaf.gpu.assign(leaf.array, leaf.dense, stream)
        yield from self._drain()

    def _drain(self) -> Job:
        while self._under_way:
            yield Wait.TURN if self._retire() else Wait.GPU

    def cleanly(self, job: Job) -> Job:
        """Run `job`. If it fails, first let what is under way end, while the GPU still answers."""
        try:
            yield from job
        except Exception:
            while self._under_way:
                with contextlib.suppress(Exception):
                    yield from self._drain()
            raise

    def _after_earlier_work(self, is_off: Callable[[], bool]) -> Job:
        while self._marks and not is_off():
            gpu, is_done = self._marks[-1]
            gpu.own_stream()  # Or this thread's first call into CUDA could start GPU 0.
            if is_done():
                self._marks.pop()
            else:
                yield Wait.GPU

    def _until_arrived(
        self, wanted: int, arrived: Callable[[], tuple[int, bool]], is_off: Callable[[], bool]
    ) -> Generator[Wait, None, int]:
        while True:
            nbytes, is_all = arrived()
            if nbytes >= wanted or is_all or is_off():
                return nbytes
            if self._under_way:  # It must not sleep with pieces that others need.
                yield Wait.TURN if self._retire() else Wait.GPU
            else:
                yield Wait.ENGINE

    def _take(self, gpu: Gpu) -> Generator[Wait, None, Bytes]:
        while len(self._under_way) >= _DEPTH or not _pools[gpu]:
            yield Wait.TURN if self._retire() else Wait.GPU
        return _pools[gpu].pop()

    @contextlib.contextmanager
    def _copying(
        self, gpu: Gpu, piece: Bytes | None, then: Callable[[], object] | None
    ) -> Iterator[Any]:
        try:
            stream = gpu.own_stream()
            yield stream
            self._under_way.append(_Copy(gpu.mark(stream), gpu, piece, then))
        except Exception:
            _give_back(gpu, piece)
            raise

    def _retire(self) -> bool:
        """End the oldest copy if the GPU has finished it."""
        if not self._under_way:
            return False
        copy = self._under_way.popleft()
        try:
            if not copy.is_done():
                self._under_way.appendleft(copy)
                return False
            if copy.then is not None:
                copy.then()
        except Exception:
            _give_back(copy.gpu, copy.piece)
            raise
        _give_back(copy.gpu, copy.piece)
        return True


def _keep(leaf: Leaf, span: slice, part: Bytes, on_ready: Callable[[int], object]) -> None:
    leaf.mirror[span] = part
    on_ready(leaf.offset + span.stop)


def _give_back(gpu: Gpu, piece: Bytes | None) -> None:
    if piece is not None:
        _pools[gpu].append(piece)
