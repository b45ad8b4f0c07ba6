"""Codecs on normally distributed float32: on one core, and through a channel on a slow link."""

import functools
import statistics
import time
from typing import Any

import numpy as np

import tensorwire as tw
from benchmarks.suite import needs
from benchmarks.suite.trial import Trial, mean_seconds, require
from tensorwire.codecs import Codec, Encoder, decode

ARRAYS = 15
MESSAGE_BYTES = 1 << 20


@functools.lru_cache(1)
def _noise(nbytes: int, count: int) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(nbytes // 4, np.float32) for _ in range(count)]


def on_one_core(trial: Trial, codec: Codec, measured: str) -> float:
    """The median time to `"encode"` or `"decode"` an array, or the `"size"` that is left of it."""
    xs, encoder = _noise(trial.size, ARRAYS), Encoder(codec)
    require(decode(Encoder(codec).encode(xs[0])) @ xs[0] > 0)
    if measured == "size":
        return codec.bytes_out / codec.bytes_in
    times = [mean_seconds(functools.partial(encoder.encode, x), 1) for x in xs]
    if measured == "decode":
        message = encoder.encode(xs[0])
        times = [mean_seconds(lambda: decode(message), 1) for _ in xs]
    return statistics.median(times)


def _stream(nbytes: int, codec: Codec | None) -> float:
    count = max(1, nbytes // MESSAGE_BYTES)
    (x,) = _noise(nbytes // count, 1)
    with tw.init() as comm:
        comm.broadcast(x)  # Uses up the burst that an idle link allows.
        comm.barrier()
        began = time.perf_counter()
        with tw.Channel(comm, 1 - comm.rank, codec=codec) as channel:
            if comm.rank == 1:
                require(sum(value.nbytes for value in channel) == count * x.nbytes)
                return time.perf_counter() - began
            for _ in range(count):
                channel.send(x)
    return 0.0


def on_a_slow_link(trial: Trial, codec: Codec | None, rate: str) -> float:
    """Encoding, moving and decoding `size` bytes between two test hosts."""
    with needs.network(2) as network:
        for host in network.hosts:
            host.slow(rate)
        return max(rank.result() for rank in network.job(_stream, network.hosts, trial.size, codec))
