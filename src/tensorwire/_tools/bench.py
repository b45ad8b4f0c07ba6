"""Measuring the link between two ranks. The first leads: it keeps the time and the results."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorwire._base.errors import Error
from tensorwire._base.settings import size_text
from tensorwire._comm.communicator import Communicator
from tensorwire._core import wait_all

_DATA, _CONTROL = 0, 1
_BATCHES = 5
_WINDOW = 64
_WINDOW_BYTES = 64 << 20
_PATTERN_PERIOD = 65521  # A prime, so that a piece in the wrong place shows.


class CorruptionError(Error):
    """Bytes arrived that were not sent."""


@dataclass(frozen=True)
class Result:
    nbytes: int
    latency_us: float
    bandwidth_gb_per_s: float
    messages_per_s: float


def memory_needed(nbytes: int) -> int:
    """By one rank: two buffers, the expected bytes, and the outcome of comparing them."""
    return 4 * nbytes * _window(nbytes)


class Link:
    """Both ranks of `pair` make the same calls. `wrap` turns an array into the kind to be sent."""

    def __init__(
        self, pair: Communicator, seconds: float, wrap: Callable[[NDArray[np.uint8]], Any]
    ) -> None:
        self._pair, self._seconds, self._wrap = pair, seconds, wrap
        self._leads, self._peer = pair.rank == 0, 1 - pair.rank
        self._seed = 0

    def measure(self, nbytes: int) -> Result:
        one_way = self._bounce(nbytes) / 2
        rate = _window(nbytes) / self._stream(nbytes)
        return Result(nbytes, one_way * 1e6, rate * nbytes / 1e9, rate)

    def _bounce(self, nbytes: int) -> float:
        """Each rank sends on what it has just received, so damage in any round lasts to the end."""
        send, recv_into, peer = self._pair.send, self._pair.recv_into, self._peer
        arrays = [np.zeros(nbytes, np.uint8) for _ in range(2)]

        def batch(rounds: int) -> float:
            expected = self._pattern(nbytes)
            arrays[0][:] = expected if self._leads else 0
            arrays[1][:] = 0
            ours, theirs = map(self._wrap, arrays)
            start = self._start()
            if self._leads:
                for _ in range(rounds):
                    send(ours, peer)
                    recv_into(theirs, peer)
                    ours, theirs = theirs, ours
            else:
                for _ in range(rounds):
                    recv_into(ours, peer)
                    send(ours, peer)
            seconds = time.perf_counter() - start
            self._verify(np.asarray(ours), expected, nbytes)
            return seconds

        return self._median(batch)

    def _stream(self, nbytes: int) -> float:
        """A window of messages is in flight at once, each with a buffer and bytes of its own."""
        pair, peer, window = self._pair, self._peer, _window(nbytes)
        array = np.zeros(window * nbytes, np.uint8)
        slots = [self._wrap(row) for row in array.reshape(window, nbytes)]

        def batch(rounds: int) -> float:
            expected = self._pattern(array.size)
            array[:] = expected if self._leads else 0
            start = self._start()
            for _ in range(rounds):
                if self._leads:
                    wait_all([pair.isend(slot, peer, _DATA) for slot in slots])
                    pair.recv(peer, _CONTROL)
                else:
                    wait_all([pair.irecv_into(slot, peer, _DATA) for slot in slots])
                    pair.send(None, peer, _CONTROL)
            seconds = time.perf_counter() - start
            self._verify(array, expected, nbytes)
            return seconds

        return self._median(batch)

    def _median(self, batch: Callable[[int], float]) -> float:
        """Seconds for one round. Finding how many rounds fill a batch also warms everything up."""
        rounds, target = 1, self._seconds / _BATCHES
        batch(rounds)
        while (seconds := self._leaders(batch(rounds))) < target / 2:
            rounds = int(rounds * min(target / max(seconds, 1e-9), 16))
        return statistics.median(batch(rounds) for _ in range(_BATCHES)) / rounds

    def _leaders(self, seconds: float) -> float:
        theirs = self._pair.sendrecv(seconds, self._peer, self._peer, _CONTROL)
        return seconds if self._leads else float(theirs)

    def _start(self) -> float:
        self._pair.barrier()
        return time.perf_counter()

    def _pattern(self, nbytes: int) -> NDArray[np.uint8]:
        """New bytes each time, none of them zero."""
        self._seed += 1
        random = np.random.default_rng(self._seed)
        return np.resize(random.integers(1, 256, min(nbytes, _PATTERN_PERIOD), np.uint8), nbytes)

    def _verify(self, found: NDArray[np.uint8], expected: NDArray[np.uint8], nbytes: int) -> None:
        if not all(self._pair.all_gather(np.array_equal(found, expected))):
            raise CorruptionError(f"messages of {size_text(nbytes)} arrived with wrong bytes")


def _window(nbytes: int) -> int:
    return max(1, min(_WINDOW, _WINDOW_BYTES // max(nbytes, 1)))
