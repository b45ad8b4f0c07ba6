"""`tw.merge`."""

import asyncio
import contextlib
import itertools
import os
import random
import signal

import pytest
from support.children import DEADLINE, wait_until
from support.forks import CHILD_REFUSED, outcome_in_parent
from support.interrupts import every_interrupt
from support.ranks import (
    BRIEF,
    LARGE,
    MIB,
    SMALL,
    counter,
    ctrl_c_during,
    in_thread,
    is_pattern,
    pattern,
    ranks,
)

import tensorwire as tw

SHM, BOTH = ["shm"], ["shm", "tcp"]
both_ways = pytest.mark.parametrize("awaited", [False, True], ids=["for", "async-for"])


def one(merged, awaited, **options):
    return asyncio.run(merged.arecv(**options)) if awaited else merged.recv(**options)


def rest(merged, awaited):
    async def collect():
        return [pair async for pair in merged]

    return asyncio.run(collect()) if awaited else [*merged]


def values(pairs, channel):
    return [value for source, value in pairs if source is channel]


def produce(comm, items, peer=0, **options):
    with tw.Channel(comm, peer, **options) as channel:
        for item in items:
            channel.send(item)


@both_ways
@ranks(4, paths=BOTH)
def test_every_value_comes_once_and_in_its_channels_order(comm, awaited):
    sizes = [SMALL, LARGE, 0] * 3 * comm.rank
    if comm.rank > 0:
        return produce(comm, (pattern(size, seed) for seed, size in enumerate(sizes)))
    channels = [tw.Channel(comm, peer) for peer in (1, 2, 3)]
    merged = tw.merge(channel for channel in channels * 2)
    assert merged.channels == (*channels,)
    pairs = rest(merged, awaited)
    for channel in channels:
        got = values(pairs, channel)
        assert [x.size for x in got] == [SMALL, LARGE, 0] * 3 * channel.peer
        assert all(is_pattern(x, x.size, seed) for seed, x in enumerate(got))
    assert merged.channels == () and rest(merged, awaited) == rest(tw.merge([]), awaited) == []
    with pytest.raises(EOFError):
        one(merged, awaited)


@both_ways
@ranks(3, paths=SHM)
def test_ready_channels_take_turns(comm, awaited):
    if comm.rank == 2:
        comm.side.hear(0)
    if comm.rank > 0:
        produce(comm, range(60 if comm.rank == 1 else 5), depth=60)
        return comm.send(None, 0)
    merged = tw.merge(tw.Channel(comm, peer, depth=60) for peer in (1, 2))
    comm.recv(1)
    assert [one(merged, awaited)[1] for _ in range(3)] == [0, 1, 2]
    comm.side.tell(2)
    comm.recv(2)
    assert [channel.peer for channel, _ in rest(merged, awaited)][:10] == [1, 2] * 5


@both_ways
@ranks(3, paths=["shm-no-attach", "tcp"])
def test_a_producer_that_stops_in_mid_transfer_holds_up_nobody(comm, awaited):
    huge = 64 * MIB
    if comm.rank > 0:
        comm.side.hear(0)
        return produce(comm, [pattern(huge)] if comm.rank == 1 else [pattern(LARGE)] * 10)
    merged = tw.merge(tw.Channel(comm, peer) for peer in (1, 2))
    comm.side.tell(1)
    wait_until(lambda: has_begun(comm, huge))
    with comm.side.stopped(1):
        comm.side.tell(2)
        got = []
        while sum(channel.peer == 2 for channel, _ in got) < 10:
            got.append(one(merged, awaited))
    assert sorted(x.size for _, x in got + rest(merged, awaited)) == [LARGE] * 10 + [huge]


def has_begun(comm, nbytes):
    moving = any(one.under_way for one in comm._pending()[0])
    return moving or counter(comm, "bytes_received", 1) >= nbytes


@both_ways
@ranks(4, killed=[1], paths=BOTH)
def test_each_failure_is_raised_once_after_its_values(comm, awaited):
    if comm.rank == 1:
        comm.channel = tw.Channel(comm, 0)
        comm.channel.send("last words")
        comm.send(None, 0)
    elif comm.rank == 2:
        with pytest.raises(ZeroDivisionError):
            produce(comm, (1 / n for n in (1, 0)))
    elif comm.rank == 3:
        produce(comm, range(20))
    else:
        merged, seen = tw.merge(tw.Channel(comm, peer) for peer in (1, 2, 3)), {1: [], 2: [], 3: []}
        comm.recv(1)
        comm.side.kill(1)
        with contextlib.suppress(EOFError):
            while True:
                try:
                    channel, value = one(merged, awaited)
                except tw.PeerLostError as error:
                    channel, value = merged.last_failed, f"lost {error.rank}"
                seen[channel.peer].append(value)
        assert seen == {1: ["last words", "lost 1"], 2: [1.0, "lost 2"], 3: [*range(20)]}


@ranks(2, paths=SHM)
def test_nothing_is_taken_ahead(comm):
    channels = [tw.Channel(comm, 1 - comm.rank, depth=4) for _ in range(2)]
    if comm.rank == 1:
        comm.side.hear(0)
        for number, channel in itertools.product(range(4), channels):
            channel.send(number)
        return [channel.close() for channel in channels]
    merged = tw.merge(channels, timeout=BRIEF)
    for call in merged.__next__, lambda: rest(merged, True), lambda: merged.recv(timeout=0):
        with pytest.raises(tw.TimeoutError, match=r"any of <channel between ranks 0 and 1.*, <"):
            call()
    ctrl_c_during(lambda: merged.recv(timeout=None))
    comm.side.tell(1)
    pairs = [merged.recv(timeout=None), next(tw.merge(channels))]
    pairs += [(channel, channel.recv()) for channel in channels]
    with contextlib.suppress(EOFError):
        while True:
            pairs.append(merged.recv(timeout=None))
    assert [values(pairs, channel) for channel in channels] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("options", [{}, {"error": MemoryError, "again_after": 1}], ids=["1", "2"])
@ranks(2, paths=SHM)
def test_an_interrupt_at_any_place_loses_no_value_no_failure_and_no_channel(comm, options):
    if comm.rank == 1:
        while comm.side.hear(0):
            idle = tw.Channel(comm, 0)
            with contextlib.suppress(KeyError), tw.Channel(comm, 0) as failing:
                failing.send("before")
                raise KeyError
            produce(comm, ["only"])
            comm.send(None, 0)
            comm.side.hear(0)
            with idle:
                idle.send("late")
        return
    for interrupt in every_interrupt(**options):
        comm.side.tell(1, True)
        merged, got = tw.merge([tw.Channel(comm, 1) for _ in range(3)]), []
        comm.recv(1)
        with interrupt:
            for _ in range(3):
                try:
                    got += [merged.recv()[1]]
                except tw.PeerLostError:
                    got += ["lost"]
        comm.side.tell(1)
        while merged.channels:
            try:
                for _, value in merged:
                    got += [value]
            except tw.PeerLostError:
                got += ["lost"]
        assert sorted(got) == ["before", "late", "lost", "only"], interrupt
    comm.side.tell(1, False)


@ranks(3, paths=BOTH)
def test_threads_and_cancelled_tasks_share_a_merge_and_its_channels(comm):
    if comm.rank > 0:
        return produce(comm, ((comm.rank, number) for number in range(400)))
    channels = [tw.Channel(comm, peer) for peer in (1, 2)]
    merged = tw.merge(channels)

    async def impatient():
        got = []
        with contextlib.suppress(EOFError):
            while True:
                with contextlib.suppress(TimeoutError):
                    got.append(await asyncio.wait_for(merged.arecv(), random.random() * 1e-3))
        return got

    workers = [in_thread(rest, merged, awaited) for awaited in (False, False, True, True)]
    workers += [in_thread(asyncio.run, impatient()), in_thread(rest, tw.merge(channels), True)]
    got = [*channels[0], *(value for worker in workers for _, value in worker.result())]
    assert sorted(got) == [*itertools.product((1, 2), range(400))]


@both_ways
@ranks(2, paths=SHM)
def test_a_waiting_merge_notices_what_other_threads_do(comm, awaited):
    closed, discarded, added = (tw.Channel(comm, 1 - comm.rank) for _ in range(3))
    if comm.rank == 1:
        added.send("added")
        comm.side.hear(0)
        discarded.send("kept")
        return comm.side.hear(0)
    merged = tw.merge([closed, discarded], keep_open=True)
    waiting = in_thread(one, merged, awaited)
    wait_until(lambda: sum(one.watched for one in comm._pending()[0]) == 2)
    merged.add(added)
    assert waiting.result() == (added, "added")
    waiting = in_thread(rest, merged, awaited)
    closed.close()
    merged.discard(discarded)
    merged.discard(added)
    wait_until(lambda: not merged.channels)
    comm.side.tell(1)
    assert discarded.recv() == "kept" and not waiting.done()
    merged.seal()
    assert waiting.result() == []
    comm.side.tell(1)


@ranks(2, paths=SHM)
def test_misuse_is_named(comm):
    sending, both_receive = (tw.Channel(comm, 1 - comm.rank, tag) for tag in (comm.rank, 2))
    too_early = tw.merge([sending])
    sending.send(None)
    with pytest.raises(ValueError, match="used to send"):
        tw.merge([sending])
    for channels in sending, [comm], None:
        with pytest.raises(TypeError):
            tw.merge(channels)
    with pytest.raises(ValueError, match="timeout"):
        tw.merge([], timeout=-1)
    for merged, error in (too_early, ValueError), (tw.merge([both_receive]), tw.MismatchError):
        with pytest.raises(error):
            next(merged)
        assert [*merged] == []
    comm.side.meet()


@both_ways
@ranks(2, paths=SHM)
def test_channels_of_a_job_and_of_clients_that_come_and_go(comm, awaited):
    if comm.rank == 1:
        address = comm.recv(0)
        for _ in range(5):
            with tw.connect(address) as client:
                produce(client, [client.rank] * 3)
        return produce(comm, [0] * 3)

    def admit():
        for _ in range(5):
            merged.add(tw.Channel(server, server.accept()))
        merged.seal()

    with tw.listen("tcp://127.0.0.1:0") as server:
        merged = tw.merge([tw.Channel(comm, 1)], keep_open=True)
        admitting = in_thread(admit)
        comm.send(server.address, 1)
        assert sorted(value for _, value in rest(merged, awaited)) == sorted([*range(6)] * 3)
        admitting.result()


@ranks(2, paths=SHM)
def test_idle_channels_are_not_asked_and_a_dropped_merge_leaves_nothing(comm):
    channels = [tw.Channel(comm, 1 - comm.rank) for _ in range(300)]
    if comm.rank == 1:
        comm.side.hear(0)
        for number in range(100):
            channels[7].send(number)
        return comm.side.hear(0)
    descriptors, merged = len(os.listdir("/proc/self/fd")), tw.merge(channels)
    with contextlib.suppress(tw.TimeoutError):
        merged.recv(timeout=0)
    for idle in channels[8:]:
        idle._end.take = None
    comm.side.tell(1)
    assert [next(merged) for _ in range(100)] == [(channels[7], n) for n in range(100)]
    del merged
    assert len(os.listdir("/proc/self/fd")) == descriptors
    comm.side.tell(1)


@both_ways
@ranks(4, killed=[3], paths=BOTH)
def test_what_had_arrived_before_a_regroup_comes_before_the_error(comm, awaited):
    if comm.rank == 0:
        merged = tw.merge(tw.Channel(comm, peer, depth=9) for peer in (1, 2, 2))
    elif comm.rank < 3:
        comm.channels = channels = [tw.Channel(comm, 0, depth=9) for _ in range(comm.rank)]
        for number in range(9 * (comm.rank - 1)):
            channels[0].send(number)
        for closed in channels[1:]:
            closed.close()
    comm.side.meet()
    if comm.rank == 3:
        return
    if comm.rank == 0:
        comm.side.kill(3)
    wait_until(lambda: comm.lost)
    comm.regroup()
    if comm.rank == 0:
        assert [one(merged, awaited)[1] for _ in range(9)] == [*range(9)]
        for _ in range(2):
            with pytest.raises(tw.ClosedError, match="closed or replaced"):
                rest(merged, awaited)
        assert rest(merged, awaited) == []


@both_ways
@ranks(2, paths=SHM)
def test_a_forked_child_is_refused_and_the_parent_goes_on(comm, awaited):
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 1:
            comm.side.hear(0)
            channel.send("only")
            return
        merged = tw.merge([channel], timeout=None)
        with pytest.raises(tw.TimeoutError):
            merged.recv(timeout=0)  # From now on its channel sleeps, and is not asked.

        def in_child():
            signal.alarm(DEADLINE // 4)  # So that one that waits does not outlive the test.
            asyncio.run(merged.arecv()) if awaited else merged.recv()

        _, statuses = outcome_in_parent(lambda fork: fork(), in_child)
        comm.side.tell(1)
        assert merged.recv() == (channel, "only")
        assert statuses == [CHILD_REFUSED]
