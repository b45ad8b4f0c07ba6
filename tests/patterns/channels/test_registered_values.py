"""Registered types, and the other values that need building, through channels."""

import asyncio
import dataclasses

import numpy as np
import pytest
from support.ranks import LARGE, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import codecs

WAYS = {
    "blocking": (lambda channel, value: channel.send(value), tw.Channel.recv),
    "given": (lambda channel, value: channel.send(value, copy=False), tw.Channel.recv),
    "awaited": (
        lambda channel, value: asyncio.run(channel.asend(value)),
        lambda channel: asyncio.run(channel.arecv()),
    ),
    "merged": (tw.Channel.send, lambda channel: next(tw.merge([channel]))[1]),
}


def registered(builds):
    """A class whose objects can be made only while `builds()`."""

    @tw.register
    @dataclasses.dataclass
    class Batch:
        x: object
        tags: set

    class Wrapped:
        def __init__(self, batch):
            self.batch = batch

    def unflatten(batch):
        assert builds(), "refused"
        return Wrapped(batch)

    tw.register(Wrapped, lambda wrapped: wrapped.batch, unflatten, name="Wrapped")
    return Batch, Wrapped


@pytest.mark.parametrize("way", WAYS)
@ranks(2, paths=["shm", "tcp"])
def test_objects_are_built_by_the_receiver_alone_and_stay_if_that_fails(comm, way):
    (send, recv), calls = WAYS[way], []
    Batch, Wrapped = registered(lambda: calls.append(None) or len(calls) > 3)
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            for seed in range(3):
                x = tw.empty(LARGE, np.uint8)
                x[:] = pattern(LARGE, seed)
                send(channel, Wrapped(Batch(x, {seed})))
            assert not calls
            return
        for seed, failures in enumerate([2, 1, 0]):
            for _ in range(failures):
                with pytest.raises(tw.MismatchError, match=r"'Wrapped'.*refused.*stays in <chan"):
                    recv(channel)
            if seed == 0:
                with tw.as_unregistered():
                    assert recv(channel).name == "Wrapped"
            else:
                batch = recv(channel).batch
                assert type(batch) is Batch and batch.tags == {seed}
                assert is_pattern(batch.x, LARGE, seed)


@pytest.mark.parametrize("way", WAYS)
@ranks(2, paths=["shm"])
def test_a_codec_reaches_the_arrays_inside_objects(comm, way):
    (send, recv), calls = WAYS[way], []
    Batch, Wrapped = registered(lambda: calls.append(None) or len(calls) > 1)
    with tw.Channel(comm, 1 - comm.rank, codec=codecs.TopK(k=1)) as channel:
        if comm.rank == 0:
            for _ in range(2):
                send(channel, Wrapped(Batch(np.float32([5, 3, 1]), {7})))
            assert not calls
            return
        with pytest.raises(tw.MismatchError, match=r"'Wrapped'.*refused.*Nothing is lost"):
            recv(channel)
        for expected in [5, 0, 0], [0, 6, 0]:  # The second shows the error feedback.
            batch = recv(channel).batch
            assert (type(batch), batch.x.tolist(), batch.tags) == (Batch, expected, {7})


@ranks(2, paths=["shm"])
def test_a_value_that_cannot_be_built_holds_up_no_other_channel(comm):
    _, Wrapped = registered(lambda: False)
    with tw.Channel(comm, 1 - comm.rank) as bad, tw.Channel(comm, 1 - comm.rank) as good:
        if comm.rank == 0:
            bad.send(Wrapped(1))
            good.send(2)
            return comm.send(None, 1)
        comm.recv(0)
        merged = tw.merge([bad, good])
        with pytest.raises(tw.MismatchError):
            next(merged)
        assert merged.last_failed is bad and next(merged) == (good, 2)
        with tw.as_unregistered():
            assert [value.value for _, value in merged] == [1]


@ranks(2, paths=["shm"])
def test_a_sender_builds_nothing_even_if_its_peer_sends_too(comm):
    _, Wrapped = registered(lambda: False)
    channel = tw.Channel(comm, 1 - comm.rank, depth=1)
    if comm.rank == 0:
        channel.send(Wrapped(1))
        comm.send(None, 1)
    else:
        comm.recv(0)
        with pytest.raises(tw.MismatchError, match="both ends"):
            channel.send(Wrapped(2))
    comm.side.meet()
