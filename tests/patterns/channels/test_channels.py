"""`tw.Channel`."""

import sys
import warnings

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import (
    BRIEF,
    LARGE,
    NO_BUDGET,
    SMALL,
    counter,
    ctrl_c_during,
    in_thread,
    is_pattern,
    pattern,
    ranks,
)

import tensorwire as tw
from tensorwire import codecs

SHM = ["shm"]


@ranks(2)
def test_values_of_any_size_arrive_in_order_and_closing_ends_the_loop(comm):
    sizes = [SMALL, LARGE, 0, LARGE + 7, 1] * 3
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            for seed, size in enumerate(sizes):
                channel.send({"seed": seed, "data": pattern(size, seed)})
            channel.send(None)
        else:
            *values, last = channel
            assert last is None and [value["seed"] for value in values] == [*range(len(sizes))]
            assert all(is_pattern(v["data"], sizes[v["seed"]], v["seed"]) for v in values)
            assert [*channel] == []
            with pytest.raises(EOFError) as caught:
                channel.recv()
            assert isinstance(caught.value, tw.ClosedError)
    assert "torch" not in sys.modules


@ranks(2, env=NO_BUDGET)
def test_the_sender_runs_ahead_by_depth_and_may_reuse_its_buffer(comm):
    for size in (SMALL, LARGE):
        comm.side.meet()
        if comm.rank == 0:
            channel, buffer = tw.Channel(comm, 1, depth=3), np.empty(size, np.uint8)
            with comm.side.stopped(1):
                for seed in range(3):
                    buffer[:] = pattern(size, seed)
                    channel.send([buffer])
                buffer[:] = 0
                with pytest.raises(tw.TimeoutError, match="rank 1 to take one of 3 values"):
                    channel.send("never", timeout=BRIEF)
            comm.side.tell(1)
            channel.send("fourth")
            with pytest.raises(tw.TimeoutError):
                channel.send("never", timeout=BRIEF)
            comm.side.tell(1)
            channel.close()
        else:
            channel = tw.Channel(comm, 0)
            comm.side.hear(0)
            first = channel.recv()
            comm.side.hear(0)
            *values, last = first, *channel
            assert [is_pattern(v, size, seed) for seed, (v,) in enumerate(values)] == [True] * 3
            assert last == "fourth"


@ranks(2, env=NO_BUDGET)
def test_values_move_while_both_ranks_do_something_else(comm):
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            channel.send(pattern(LARGE))
            channel.send(pattern(LARGE))
        else:
            wait_until(lambda: counter(comm, "bytes_received", 0) >= 2 * LARGE)
            assert is_pattern(channel.recv(), LARGE)
        comm.side.meet()


@ranks(2, paths=SHM)
def test_a_depth_of_thousands_and_a_channel_with_no_values(comm):
    with tw.Channel(comm, 1 - comm.rank, depth=20_000) as channel:
        if comm.rank == 0:
            for number in range(20_000):
                channel.send(number)
        comm.side.meet()
        assert comm.rank == 0 or [channel.recv() for _ in range(20_000)] == [*range(20_000)]
    with tw.Channel(comm, 1 - comm.rank) as channel:
        assert comm.rank == 0 or [*channel] == []


@ranks(3, paths=SHM)
def test_channels_meet_neither_each_other_nor_plain_messages(comm):
    if comm.rank == 1:
        return
    peer = 2 - comm.rank
    tags = [0, 0, 5] if comm.rank == 0 else [5, 0, 0]
    channels = sorted(((tag, tw.Channel(comm, peer, tag)) for tag in tags), key=lambda x: x[0])
    comm.send("plain", peer)
    for number, (_, channel) in enumerate(channels):
        with channel:
            if comm.rank == 2:
                channel.send(number)
            else:
                assert [*channel] == [number]
    assert comm.recv(tw.ANY, tw.ANY) == "plain" and comm.probe(tw.ANY, tw.ANY) is None


@ranks(3, killed=[2])
def test_a_killed_sender_raises_after_what_had_arrived(comm):
    if comm.rank == 2:
        comm.channel = tw.Channel(comm, 0)
        comm.channel.send("first")
        comm.send(None, 0)
    elif comm.rank == 0:
        channel = tw.Channel(comm, 2)
        comm.recv(2)
        comm.side.kill(2)
        assert next(channel) == "first"
        for _ in range(2):
            with pytest.raises(tw.PeerLostError, match="rank 2 was lost") as caught:
                next(channel)
            assert caught.value.rank == 2


@ranks(2)
def test_an_exception_or_a_dropped_end_does_not_look_like_the_end(comm):
    if comm.rank == 0:
        with pytest.raises(ZeroDivisionError), tw.Channel(comm, 1) as channel:
            channel.send(1)
            channel.send(1 / 0)
        tw.Channel(comm, 1).send(1)
    else:
        for reason in ("failed with ZeroDivisionError", "dropped its end"):
            channel = tw.Channel(comm, 0)
            assert channel.recv() == 1
            with pytest.raises(tw.PeerLostError, match=reason):
                list(channel)


@ranks(2, env=NO_BUDGET)
def test_a_value_given_up_at_close_leaves_no_silent_gap(comm):
    with comm.side.join("hasty", timeout=None) as hasty:
        if comm.rank == 0:
            with warnings.catch_warnings(record=True) as warned, pytest.raises(LookupError):
                warnings.simplefilter("always")
                with tw.Channel(hasty, 1) as channel:
                    channel.send(pattern(LARGE))
                    channel.send("small")
                    raise LookupError
            assert "undelivered" in str(warned[0].message)
            hasty.send(None, 1)
        else:
            hasty.recv(0)
            with pytest.raises(tw.PeerLostError, match="gave up"):
                tw.Channel(hasty, 0).recv()
        comm.side.meet()


@ranks(2)
def test_the_sender_learns_how_the_receiver_left(comm):
    for kind, text in [(tw.ClosedError, "has closed it"), (tw.PeerLostError, "KeyError")]:
        if comm.rank == 0:
            with pytest.raises(kind, match=text), tw.Channel(comm, 1) as channel:
                while True:
                    channel.send(pattern(LARGE))
        else:
            with pytest.raises(KeyError), tw.Channel(comm, 0) as channel:
                channel.recv()
                if kind is tw.ClosedError:
                    channel.close()
                raise KeyError


@ranks(2, killed=[1])
def test_close_reports_values_that_a_dead_receiver_never_took(comm):
    comm.channel = channel = tw.Channel(comm, 1 - comm.rank)
    comm.side.meet()
    if comm.rank == 0:
        channel.send("lost")
        comm.side.kill(1)
        wait_until(lambda: comm.lost)
        with pytest.raises(tw.PeerLostError):
            channel.close()
        channel.close()


@ranks(2, paths=SHM)
def test_a_timeout_ctrl_c_or_bad_value_damages_nothing(comm):
    with tw.Channel(comm, 1 - comm.rank, 7, codec=codecs.TopK(k=1)) as channel:
        if comm.rank == 0:
            comm.side.hear(1)
            with pytest.raises(TypeError, match="object"):
                channel.send([np.float32([1, 50]), object()])
            channel.send([np.float32([3, 2])])
            channel.send([np.float32([3, 2])])
        else:
            with pytest.raises(tw.TimeoutError, match="ranks 1 and 0, tag 7"):
                channel.recv(timeout=BRIEF)
            ctrl_c_during(lambda: channel.recv())
            comm.side.tell(0)
            assert [value.tolist() for (value,) in channel] == [[3, 0], [0, 4]]


@ranks(2, paths=SHM)
def test_threads_may_share_an_end_and_close_wakes_them(comm):
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            for thread in [in_thread(channel.send, number) for number in range(20)]:
                thread.result()
            comm.side.hear(1)
        else:
            threads = [in_thread(channel.recv) for _ in range(20)]
            assert sorted(thread.result() for thread in threads) == [*range(20)]
            blocked = in_thread(list, channel)
            channel.close()
            assert isinstance(blocked.exception(), tw.ClosedError)
            comm.side.tell(0)


@ranks(2, paths=SHM)
def test_misuse_is_named(comm):
    peer = 1 - comm.rank
    for arguments in [(comm.rank,), (2,), (peer, -1), (peer, 0, 0)]:
        with pytest.raises(ValueError):
            tw.Channel(comm, *arguments)
    for arguments in [(tw.ANY,), (peer, tw.ANY), (peer, 0, 2, "fp16")]:
        with pytest.raises(TypeError):
            tw.Channel(comm, *arguments)
    with tw.Channel(comm, peer) as channel:
        with pytest.raises(tw.MismatchError, match=r"both ends .* receive"):
            channel.recv()
        with pytest.raises(ValueError, match="one-way"):
            channel.send(1)
    with pytest.raises(tw.ClosedError):
        channel.recv()
    comm.side.meet()
    with tw.Channel(comm, peer, depth=1) as channel:
        if comm.rank == 0:
            channel.send(1)
            comm.send(None, 1)
            comm.recv(1)
        else:
            comm.recv(0)
            with pytest.raises(tw.MismatchError, match=r"both ends .* send"):
                channel.send(1)
            comm.send(None, 0)
        comm.side.meet()


class Negated(codecs.Codec):
    def encode(self, array):
        return -array

    def decode(self, payload, shape):
        return -payload


@ranks(2, torch=True, paths=["shm", "tcp"])
def test_codecs_shrink_what_travels(comm):
    import torch

    x, ids = torch.linspace(0, 1, 2**18).reshape(512, 512), torch.arange(1000)
    if comm.rank == 0:
        for codec in (codecs.Quantize(8), Negated(), Negated()):
            with tw.Channel(comm, 1, codec=codec) as channel:
                channel.send({"x": x, "ids": ids})
            comm.side.hear(1)
    else:
        (got,) = tw.Channel(comm, 0)
        assert counter(comm, "bytes_received", 0) < x.nbytes / 3.5
        torch.testing.assert_close(got, {"x": x, "ids": ids}, atol=1e-5, rtol=0)
        comm.side.tell(0)
        assert torch.equal(tw.Channel(comm, 0, codec=Negated()).recv()["x"], x)
        comm.side.tell(0)
        channel = tw.Channel(comm, 0)
        with pytest.raises(ValueError, match="'Negated' is not built in"):
            channel.recv()
        comm.side.tell(0)
        comm.channel = channel
