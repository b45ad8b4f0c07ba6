"""Interrupts at every place in a channel's calls, and shortages of memory."""

import itertools
import signal
import sys

import numpy as np
import pytest
from patterns.shortage import TOO_LARGE, short_of_memory
from support.children import wait_until
from support.interrupts import every_interrupt
from support.ranks import KIB, LARGE, NO_BUDGET, ctrl_c_during, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import codecs

OFFERED = 600 * KIB
MISHAPS = [{}, {"error": MemoryError}, {"error": TimeoutError, "again_after": 1}]


def interrupts():
    return itertools.chain.from_iterable(every_interrupt(**options) for options in MISHAPS)


@pytest.mark.parametrize("nbytes", [10, OFFERED])
@ranks(2)
def test_a_send_that_is_interrupted_has_not_sent(comm, nbytes):
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            sent, data = [], pattern(nbytes)
            for attempt, interrupt in enumerate(interrupts()):
                with interrupt:
                    channel.send((attempt, data))
                    sent += [attempt]
                channel.send((~attempt, data))
                sent += [~attempt]
            channel.close()
            comm.side.tell(1, sent)
        else:
            got = [attempt for attempt, data in channel if is_pattern(data, nbytes)]
            assert got == comm.side.hear(0)


@ranks(2)
def test_error_feedback_counts_only_what_was_sent(comm):
    x, settings = np.float32([5, 3, 2]), np.geterr()
    with tw.Channel(comm, 1 - comm.rank, codec=codecs.TopK(k=1)) as channel:
        if comm.rank == 0:
            for interrupt in every_interrupt():
                with interrupt:
                    channel.send(x)
                channel.send(x)
                assert np.geterr() == settings
        else:
            undisturbed = codecs.Encoder(codecs.TopK(k=1))
            alike = [(got == codecs.decode(undisturbed.encode(x))).all() for got in channel]
            assert len(alike) > 50 and all(alike)


class InPlace(codecs.Codec):
    def encode(self, array):
        return array + 1

    def decode(self, payload, shape):
        payload -= 1
        return payload


@pytest.mark.parametrize(("nbytes", "codec"), [(8, None), (OFFERED, None), (8, InPlace())])
@ranks(2)
def test_the_value_of_an_interrupted_recv_goes_to_the_next(comm, nbytes, codec):
    channel = tw.Channel(comm, 1 - comm.rank, codec=codec)
    if comm.rank == 0:
        with pytest.raises(tw.ClosedError, match="has closed it"), channel:
            for number in itertools.count():
                channel.send(np.full(nbytes // 8, float(number)))
        return
    got = []
    for interrupt in interrupts():
        with interrupt:
            got += [channel.recv()[-1]]
        got += [channel.recv()[-1]]
    for interrupt in every_interrupt():
        with interrupt:
            for value in channel:
                got += [value[-1]]
                break
        got += [channel.recv()[-1]]
    assert got == [*range(len(got))]
    channel.close()


@ranks(2)
def test_interrupts_do_not_make_a_channel_deeper(comm):
    with tw.Channel(comm, 1 - comm.rank, depth=1) as channel:
        if comm.rank == 0:
            channel.send(0)
            channel.send(1)
            comm.side.hear(1)
            with pytest.raises(tw.TimeoutError, match="one of 1 values"):
                channel.send(2, timeout=0.02)
        else:
            for interrupt in every_interrupt():
                with interrupt:
                    channel.recv()
                if not interrupt.caught:
                    break
            comm.side.tell(0)
        comm.side.meet()


@ranks(2)
def test_a_storm_of_real_signals_changes_nothing(comm):
    count, done, armed = 3000, [], False

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    with tw.Channel(comm, 1 - comm.rank, depth=32) as channel:
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        while (number := len(done)) < count:
            try:
                armed = True
                done += [channel.recv() if comm.rank else channel.send(number)]
                armed = False
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert comm.rank == 0 or [*done, *channel] == [*range(count)]


def in_step(comm):
    """The interrupts of rank 0, and as many turns for rank 1."""
    if comm.rank == 0:
        for interrupt in every_interrupt():
            comm.side.tell(1, True)
            yield interrupt
        comm.side.tell(1, False)
    else:
        while comm.side.hear(0):
            yield None


@ranks(2)
def test_a_channel_whose_making_was_interrupted_does_not_count(comm):
    for number, interrupt in enumerate(in_step(comm)):
        if comm.rank == 1:
            assert [*tw.Channel(comm, 0)] == [number]
            continue
        made = []
        with interrupt:
            made += map(tw.Channel, [comm], [1])  # With no place between making and keeping it.
        with made[0] if made else tw.Channel(comm, 1) as channel:
            channel.send(number)


@pytest.mark.parametrize("error", [None, KeyError()])
@ranks(2, env=NO_BUDGET)
def test_an_interrupted_close_can_be_repeated(comm, error):
    for interrupt in in_step(comm):
        channel = tw.Channel(comm, 1 - comm.rank)
        if comm.rank == 0:
            channel.send(pattern(OFFERED if error is None else 10))
            with interrupt:
                channel.__exit__(None, error, None)
            channel.__exit__(None, error, None)
            assert comm._pending()[1] == 0, interrupt
        elif error is None:
            assert [is_pattern(value, OFFERED) for value in channel] == [True]
        else:
            assert is_pattern(channel.recv(), 10)
            with pytest.raises(tw.PeerLostError, match="KeyError"):
                channel.recv()


@ranks(2, env=NO_BUDGET)
def test_ctrl_c_while_close_waits_gives_up_on_nothing(comm):
    if comm.rank == 0:
        channel = tw.Channel(comm, 1)
        channel.send(pattern(LARGE))
        ctrl_c_during(lambda: channel.close())
        comm.side.tell(1)
        channel.close()
    else:
        comm.side.hear(0)
        assert [is_pattern(value, LARGE) for value in tw.Channel(comm, 0)] == [True]


@ranks(2, env=NO_BUDGET, paths=["shm"])
def test_close_warns_of_what_it_gave_up_on_after_the_timeout(comm):
    if comm.rank == 0:
        comm.timeout = 0.05
        channel = tw.Channel(comm, 1)
        channel.send(pattern(LARGE))
        with pytest.warns(RuntimeWarning, match="undelivered"):
            channel.close()
        comm.timeout = None
        comm.send(None, 1)
    else:
        comm.recv(0)
        with pytest.raises(tw.PeerLostError, match=r"gave up on values .* when it closed"):
            tw.Channel(comm, 0).recv()


@ranks(2)
def test_an_interrupt_neither_hides_a_drop_nor_is_swallowed_by_it(comm):
    for interrupt in in_step(comm):
        channel = tw.Channel(comm, 1 - comm.rank)
        if comm.rank == 0:
            with interrupt:
                del channel
                sys.getrefcount(None)
            assert interrupt.caught == interrupt.fired
        else:
            with pytest.raises(tw.PeerLostError, match="dropped"):
                channel.recv()


@ranks(2)
def test_a_value_that_finds_no_memory_stays_and_keeps_its_place(comm):
    with tw.Channel(comm, 1 - comm.rank, depth=3) as channel:
        if comm.rank == 0:
            comm.side.hear(1)
            for value in np.full(TOO_LARGE, 7, np.uint8), "second", "third":
                channel.send(value)
            comm.side.tell(1)
        else:
            with short_of_memory():
                comm.side.tell(0)
                comm.side.hear(0)
                for _ in range(5):
                    with pytest.raises(MemoryError):
                        channel.recv()
            first, *rest = channel
            assert (first.size, first.min(), rest) == (TOO_LARGE, 7, ["second", "third"])


@ranks(2)
def test_a_shortage_that_is_over_before_recv_goes_unnoticed(comm):
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            comm.side.hear(1)
            channel.send(np.zeros(TOO_LARGE, np.uint8))
        else:
            with short_of_memory():
                comm.side.tell(0)
                wait_until(channel._stream.has_message)
            assert [value.size for value in channel] == [TOO_LARGE]


@ranks(2)
def test_no_memory_for_the_copy_or_for_decoding(comm):
    big = np.zeros(TOO_LARGE // 4, np.float32)
    big[-1] = 7
    with tw.Channel(comm, 1 - comm.rank) as plain:
        if comm.rank == 0:
            with short_of_memory(), pytest.raises(MemoryError):
                plain.send(big)
            plain.send("only")
        else:
            assert [*plain] == ["only"]
    with tw.Channel(comm, 1 - comm.rank, codec=codecs.TopK(k=1, error_feedback=False)) as encoded:
        if comm.rank == 0:
            encoded.send(big)
        else:
            with short_of_memory(), pytest.raises(MemoryError):
                encoded.recv()
            assert [value[-1] for value in encoded] == [7]
