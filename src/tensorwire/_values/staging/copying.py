"""Copying between arrays on a GPU and their mirrors, through a bounded pool of pinned pieces.

A piece is taken only when its copy can start at once, on a stream that waits for nothing else.
So no piece ever waits for a peer or for the user's stream, and the pool cannot deadlock.

A `MemoryError` may end a generator here at any point. A new one then goes on where that one was.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensorwire._base import locks, settings
from tensorwire._values.extents import Extent
from tensorwire._values.gpus import Gpu, IsDone, Mirror
from tensorwire._values.library import Bytes, Picks
from tensorwire._values.staging.worker import Job, Wait
from tensorwire._values.streams import is_capturing, stream_handle

PIECES = 16  # In each pool.
_DEPTH = 4  # The most that one job has under way.

_making_pool = locks.new_lock()
_pools: dict[Gpu, deque[Bytes]] = {}  # The free pieces. Unlike a list, it shrinks in place.
_piece_bytes: dict[Gpu, int] = {}


def _make_pool(gpu: Gpu) -> None:
    """All at once, because pinning memory may synchronise the whole GPU."""
    with _making_pool:
        if gpu not in _pools:
            size = max(settings.PINNED_LIMIT.read() // PIECES, 1)
            pinned = gpu.pin(size * PIECES)
            _piece_bytes[gpu] = size
            _pools[gpu] = deque(np.split(pinned, PIECES))


@dataclass
class Leaf:
    gpu: Gpu
    array: Any
    dense: Any
    mirror: Bytes
    offset: int  # In its message's payload.
    downloaded: int = 0  # The bytes whose copies have begun.
    uploaded: int = 0
    taken: "_Taken | None" = None  # If `dense` is only some slices of `array`.

    def spans(self, first: int) -> Iterator[slice]:
        size, nbytes = _piece_bytes[self.gpu], self.mirror.size
        return (slice(start, min(start + size, nbytes)) for start in range(first, nbytes, size))

    def exact_extents(self) -> list[Extent]:
        """One for each slice that is taken, or else one for the array."""
        whole = self.gpu.extent(self.array)
        if self.taken is None:
            return [whole]
        return whole.slices(self.taken.picks.axis, self.taken.picks.indices.tolist())


@dataclass
class _Taken:
    picks: Picks
    indices: Leaf  # Their way to the GPU.
    is_gathered: bool = False


@dataclass
class _Copy:
    gpu: Gpu
    piece: Bytes | None
    then: Callable[[], object] | None = None
    is_done: IsDone | None = None


class Copier:
    """The copies of one call. It keeps the arrays' memory, so that no allocator reuses it."""

    def __init__(self, stream: object) -> None:
        self._given_stream = stream
        self._streams: dict[Gpu, Any] = {}
        self._marks: list[tuple[Gpu, IsDone]] = []
        self._under_way: deque[_Copy] = deque()

    def stream_on(self, gpu: Gpu) -> Any:
        if gpu not in self._streams:
            self._streams[gpu] = stream = gpu.stream(self._given_stream)
            if is_capturing(stream_handle(stream)):
                raise ValueError(
                    "the stream is capturing a CUDA graph, which cannot hold a call that is "
                    "staged through the host"
                )
            _make_pool(gpu)
        return self._streams[gpu]

    def leaf(self, mirror: Mirror, offset: int) -> Leaf:
        gpu, array = mirror.gpu, mirror.gpu.alias(mirror.array)
        stream, picks = self.stream_on(gpu), mirror.picks
        if picks is None:
            return Leaf(gpu, array, gpu.dense(array, stream), mirror.memory, offset)
        # Only allocated here: a copy of the indices from unpinned memory could wait for the stream.
        count, whole = picks.indices.size, tuple(array.shape)
        shape = (*whole[: picks.axis], count, *whole[picks.axis + 1 :])
        dense = gpu.empty(shape, gpu.dtype_name(array), stream)
        indices = gpu.empty((count,), "int64", stream)
        taken = _Taken(picks, Leaf(gpu, indices, indices, picks.indices.view(np.uint8), 0))
        return Leaf(gpu, array, dense, mirror.memory, offset, taken=taken)

    def mark_earlier_work(self) -> None:
        """The last thing that the calling thread does. The staging thread does the rest."""
        self._marks = [(gpu, gpu.mark(stream)) for gpu, stream in self._streams.items()]

    def refresh(self, leaves: Sequence[Leaf]) -> Job:
        """Make the contiguous copies again, since an upload may have followed the caller's."""
        for leaf in leaves:
            if leaf.dense is not leaf.array and leaf.taken is None:
                self._begin_copy(leaf.gpu, None)
                leaf.gpu.assign(leaf.dense, leaf.array, leaf.gpu.own_stream())
        yield from self.drain()

    def download(
        self, leaves: Sequence[Leaf], on_ready: Callable[[int], object], is_off: Callable[[], bool]
    ) -> Job:
        """`on_ready` is told how much of the payload has reached the mirrors."""
        yield from self._gather(leaves, is_off)
        for leaf in leaves:
            yield from self.after_earlier_work(is_off)
            for span in leaf.spans(leaf.downloaded):
                if is_off():
                    break
                piece = yield from self._free_piece(leaf.gpu)
                part = piece[: span.stop - span.start]
                copy, stream = self._begin_copy(leaf.gpu, piece), leaf.gpu.own_stream()
                leaf.gpu.download(leaf.dense, span.start, part, stream)
                copy.then, leaf.downloaded = partial(_keep, leaf, span, part, on_ready), span.stop
                copy.is_done = leaf.gpu.mark(stream)
                yield Wait.TURN
        yield from self.drain()

    def upload(
        self,
        leaves: Sequence[Leaf],
        arrived: Callable[[], tuple[int, bool]],
        is_off: Callable[[], bool],
    ) -> Job:
        """`arrived` tells how much of the payload is in the mirrors, and whether that is all."""
        yield from self._gather(leaves, is_off)  # A short message leaves the rest as it was.
        for leaf in leaves:
            for span in leaf.spans(leaf.uploaded):
                nbytes = yield from self._until_arrived(leaf.offset + span.stop, arrived, is_off)
                yield from self.after_earlier_work(is_off)
                source = leaf.mirror[span][: max(nbytes - leaf.offset - span.start, 0)]
                if is_off() or not source.size:
                    break
                piece = yield from self._free_piece(leaf.gpu)
                copy, stream = self._begin_copy(leaf.gpu, piece), leaf.gpu.own_stream()
                piece[: source.size] = source
                leaf.gpu.upload(leaf.dense, span.start, piece[: source.size], stream)
                leaf.uploaded = span.stop
                copy.is_done = leaf.gpu.mark(stream)
                yield Wait.TURN
            if leaf.dense is not leaf.array and not is_off():
                self._write_back(leaf)
        yield from self.drain()

    def _gather(self, leaves: Sequence[Leaf], is_off: Callable[[], bool]) -> Job:
        """Fill the contiguous copies of the leaves that are slices, once."""
        due = [(leaf, leaf.taken) for leaf in leaves if leaf.taken and not leaf.taken.is_gathered]
        if not due:
            return
        indices = [taken.indices for _, taken in due]
        yield from self.upload(indices, lambda: (sys.maxsize, True), is_off)
        for leaf, taken in due:
            if is_off():  # Its indices may then not be there.
                return
            self._begin_copy(leaf.gpu, None)
            leaf.gpu.own_stream()
            leaf.gpu.gather(leaf.dense, leaf.array, taken.picks.axis, taken.indices.dense)
            taken.is_gathered = True
        yield from self.drain()

    def _write_back(self, leaf: Leaf) -> None:
        self._begin_copy(leaf.gpu, None)
        stream = leaf.gpu.own_stream()
        if (taken := leaf.taken) is None:
            leaf.gpu.assign(leaf.array, leaf.dense, stream)
        else:
            leaf.gpu.scatter(leaf.array, taken.picks.axis, taken.indices.dense, leaf.dense)

    def drain(self) -> Job:
        while self._under_way:
            yield Wait.TURN if self._retire() else Wait.GPU

    def wind_down(self) -> Job:
        """After a failure: let what is under way end, while the GPU still answers."""
        for copy in self._under_way:
            copy.then = None
        while self._under_way:
            try:
                yield from self.drain()
            except Exception:
                self._drop_oldest()

    def after_earlier_work(self, is_off: Callable[[], bool]) -> Job:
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

    def _free_piece(self, gpu: Gpu) -> Generator[Wait, None, Bytes]:
        """It stays in the pool until `_begin_copy`, which must come before the next yield."""
        while len(self._under_way) >= _DEPTH or not _pools[gpu]:
            yield Wait.TURN if self._retire() else Wait.GPU
        return _pools[gpu][-1]

    def _begin_copy(self, gpu: Gpu, piece: Bytes | None) -> _Copy:
        """Noted before the GPU hears of it, so that no failure loses track of the piece."""
        self._under_way.append(copy := _Copy(gpu, piece))
        if piece is not None:
            _pools[gpu].pop()
        return copy

    def _retire(self) -> bool:
        """End the oldest copy if the GPU has finished it."""
        if not self._under_way:
            return False
        copy = self._under_way[0]
        if copy.is_done is None:
            copy.is_done = copy.gpu.mark(copy.gpu.own_stream())
        if not copy.is_done():
            return False
        if copy.then is not None:
            copy.then()
        self._drop_oldest()
        return True

    def _drop_oldest(self) -> None:
        copy = self._under_way[0]
        if copy.piece is not None:
            _pools[copy.gpu].append(copy.piece)
        self._under_way.popleft()


def _keep(leaf: Leaf, span: slice, part: Bytes, on_ready: Callable[[int], object]) -> None:
    leaf.mirror[span] = part
    on_ready(leaf.offset + span.stop)
