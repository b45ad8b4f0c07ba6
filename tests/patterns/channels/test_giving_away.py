"""`send(value, copy=False)` on a channel."""

import asyncio
import os

import numpy as np
import pytest
from support.interrupts import every_interrupt
from support.ranks import BRIEF, LARGE, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import codecs


def batch(seed):
    array = tw.empty(LARGE, np.uint8)
    array[:] = pattern(LARGE, seed)
    return array


def pages_of(array):
    """The inode behind its memory, which is 0 for memory that is not shared."""
    with open("/proc/self/maps") as maps:
        for bounds, _, _, _, inode, *_ in map(str.split, maps):
            low, high = (int(bound, 16) for bound in bounds.split("-"))
            if low <= array.ctypes.data < high:
                return int(inode)


@ranks(2)
def test_pages_change_hands_and_a_steady_stream_reuses_them(comm):
    pages = []
    with tw.Channel(comm, 1 - comm.rank) as channel:
        for seed in range(30):
            if comm.rank == 0:
                x = batch(seed)
                pages.append(pages_of(x))
                if seed % 2:
                    channel.send({"x": x}, copy=False)
                else:
                    asyncio.run(channel.asend({"x": x}, copy=False))
            else:
                x = channel.recv()["x"]
                pages.append(pages_of(x))
                assert is_pattern(x, LARGE, seed)
    if comm.rank == 0:
        comm.side.tell(1, pages)
        assert len({*pages}) < 10
        with pytest.raises(ValueError, match="given away"):
            comm.send(x, 1)
    else:
        assert (pages == comm.side.hear(0)) != comm.side.over_tcp


@ranks(2, paths=["shm", "tcp"])
def test_a_send_that_raises_gives_nothing_away(comm):
    with tw.Channel(comm, 1 - comm.rank, depth=1) as channel:
        if comm.rank == 1:
            comm.side.hear(0)
            got = [is_pattern(x, LARGE, seed) for seed, x in enumerate(channel)]
            assert len(got) > 10 and all(got)
            return
        x = batch(0)
        with pytest.raises(TypeError, match=r"cannot send value\['bad'\]: ") as caught:
            channel.send({"x": x, "bad": os}, copy=False)
        assert caught.value.path == ("bad",)
        channel.send(x, copy=False)
        x = batch(1)
        with pytest.raises(tw.TimeoutError):
            channel.send(x, copy=False, timeout=BRIEF)
        comm.side.tell(1)
        channel.send(x, copy=False)
        for seed, interrupt in enumerate(every_interrupt(), 2):
            x = batch(seed)
            with interrupt:
                channel.send(x, copy=False)
                x = None
            if x is not None:
                channel.send(x, copy=False)


class KeepsItsBuffer(codecs.Codec):
    def __init__(self):
        self.buffer = np.empty(1 << 20, np.float32)

    def encode(self, array):
        self.buffer[:] = array
        return self.buffer

    def decode(self, payload, shape):
        return payload


@pytest.mark.parametrize("codec", [codecs.Cast("float16"), KeepsItsBuffer()], ids=["ours", "own"])
@ranks(2, paths=["shm"])
def test_with_a_codec_what_passes_untouched_is_given_away(comm, codec):
    with tw.Channel(comm, 1 - comm.rank, codec=codec) as channel:
        for seed in range(4):
            if comm.rank == 0:
                ids = batch(seed)
                channel.send([np.full(1 << 20, seed, np.float32), ids, pages_of(ids)], copy=False)
            else:
                floats, ids, pages = channel.recv()
                assert (floats == seed).all() and is_pattern(ids, LARGE, seed)
                assert (pages_of(ids) == pages) == isinstance(codec, codecs.Cast)
