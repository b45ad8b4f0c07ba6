"""Channels under asyncio."""

import asyncio
import contextlib
import itertools
import random
import threading

import numpy as np
import pytest
from patterns.shortage import TOO_LARGE, short_of_memory
from support.children import wait_until
from support.interrupts import every_interrupt
from support.ranks import BRIEF, LARGE, NO_BUDGET, SMALL, in_thread, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import codecs

SHM, BOTH = ["shm"], ["shm", "tcp"]


async def rounds(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancelled_after(count, coroutine):
    """Its result in a list, which is empty if a cancel after that many rounds of the loop won."""
    task = asyncio.ensure_future(coroutine)
    await rounds(count)
    task.cancel()
    await asyncio.wait([task])
    return [] if task.cancelled() else [task.result()]


@pytest.mark.parametrize("awaiting", [{0}, {1}, {0, 1}], ids=str)
@ranks(2, paths=BOTH)
def test_awaited_and_blocking_ends_pair_freely(comm, awaiting):
    sizes = [SMALL, LARGE, 0] * 4
    values = [pattern(size, seed) for seed, size in enumerate(sizes)]
    channel, threads = tw.Channel[np.ndarray](comm, 1 - comm.rank), threading.active_count()

    async def main():
        async with channel:
            got = [value async for value in channel] if comm.rank else None
            for value in [] if comm.rank else values:
                await channel.asend(value)
            assert threading.active_count() == threads
            return got

    if comm.rank in awaiting:
        got = asyncio.run(main())
    else:
        with channel:
            got = [*channel] if comm.rank else [*map(channel.send, values)]
    assert comm.rank == 0 or all(np.array_equal(*pair) for pair in zip(got, values, strict=True))


@ranks(2, paths=BOTH)
def test_a_cancel_at_any_point_loses_repeats_and_reorders_nothing(comm):
    chance = random.Random(comm.rank)

    async def attempt(coroutine):
        if chance.random() < 0.7:
            return await cancelled_after(chance.randrange(6), coroutine)
        with contextlib.suppress(TimeoutError):
            return [await asyncio.wait_for(coroutine, chance.random() * 1e-3)]
        return []

    async def main():
        async with tw.Channel(comm, 1 - comm.rank, depth=1) as channel:
            done = []
            while comm.rank == 0 and len(done) < 200:
                number = len(done)
                done += await attempt(channel.asend((number, pattern(LARGE * (number % 20 == 0)))))
            with contextlib.suppress(EOFError):
                while comm.rank == 1:
                    done += [number for number, _ in await attempt(channel.arecv())]
            assert comm.rank == 0 or done == [*range(200)]

    asyncio.run(main())


@ranks(2, paths=SHM)
def test_an_interrupt_in_an_awaited_call_loses_nothing(comm):
    def is_in_the_call(frame):  # And not in the loop's own code, which cannot survive one.
        return "/channel/" in frame.f_code.co_filename and "wake" not in frame.f_code.co_name

    async def main(channel):
        done = []
        for interrupt in every_interrupt(counted=is_in_the_call):
            with interrupt:
                done += [await (channel.arecv() if comm.rank else channel.asend(len(done)))]
            done += [await (channel.arecv() if comm.rank else channel.asend(len(done)))]
        return done

    for interrupted in 0, 1:
        with tw.Channel(comm, 1 - comm.rank) as channel:
            if comm.rank == interrupted:
                got = asyncio.run(main(channel))
            elif comm.rank == 1:
                got = [*channel]
            else:
                with pytest.raises(tw.ClosedError):
                    [*map(channel.send, itertools.count())]
        assert comm.rank == 0 or got == [*range(len(got))]


@ranks(2, paths=SHM)
def test_tasks_take_effect_in_the_order_in_which_they_began(comm):
    async def main():
        async with tw.Channel(comm, 1 - comm.rank) as channel:
            calls = [channel.arecv() if comm.rank else channel.asend(n) for n in range(1000)]
            got = await asyncio.gather(*calls)
            assert comm.rank == 0 or got == [*range(1000)]

    asyncio.run(main())


@ranks(2, paths=BOTH)
def test_tasks_of_two_loops_and_threads_share_an_end(comm):
    channel, share = tw.Channel(comm, 1 - comm.rank), 150

    def blocking(who):
        return [channel.recv() if comm.rank else channel.send((who, n)) for n in range(share)]

    async def awaited(who):
        calls = (channel.arecv() if comm.rank else channel.asend((who, n)) for n in range(share))
        return [await call for call in calls]

    async def two(who):
        return [*itertools.chain(*await asyncio.gather(awaited(who), awaited(who + 1)))]

    with channel:
        workers = [in_thread(blocking, who) for who in (0, 1)]
        workers += [in_thread(asyncio.run, two(who)) for who in (2, 4)]
        got = [value for worker in workers for value in worker.result()]
    assert comm.rank == 0 or sorted(got) == [*itertools.product(range(6), range(share))]


@ranks(2, paths=SHM)
def test_the_loop_runs_while_a_thread_is_blocked_on_the_same_end(comm):
    async def main(channel):
        blocked = in_thread(channel.recv)
        wait_until(channel._end.gate._lock.locked)
        with pytest.raises(tw.TimeoutError, match="another thread"):
            await channel.arecv(timeout=BRIEF)
        task = asyncio.create_task(channel.arecv())
        await rounds()
        comm.side.tell(0)
        assert (await task, blocked.result()) == ("second", "first")

    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            comm.side.hear(1)
            channel.send("first")
            channel.send("second")
        else:
            asyncio.run(main(channel))


@ranks(2, paths=SHM)
def test_values_that_are_always_ready_leave_other_tasks_their_turns(comm):
    async def main(channel):
        other = asyncio.create_task(rounds())
        while not other.done():
            await channel.asend(None)

    with tw.Channel(comm, 1 - comm.rank, depth=2**60) as channel:
        [*channel] if comm.rank else asyncio.run(main(channel))


@ranks(2, env=NO_BUDGET, paths=BOTH)
def test_back_pressure_and_closing_wait_beside_other_tasks(comm):
    async def main():
        channel = tw.Channel(comm, 1, depth=1)
        await channel.asend(pattern(LARGE))
        with pytest.raises(tw.TimeoutError, match="rank 1 to take one of 1 values"):
            await channel.asend("never", timeout=BRIEF)
        waiting = asyncio.create_task(channel.asend("never"))
        await rounds()
        assert await cancelled_after(10, channel.aclose()) == []
        with pytest.raises(tw.ClosedError):
            await waiting
        closing = asyncio.create_task(channel.aclose())
        await rounds()
        assert not closing.done()
        comm.side.tell(1)
        await closing

    if comm.rank == 0:
        asyncio.run(main())
    else:
        comm.side.hear(0)
        assert [is_pattern(value, LARGE) for value in tw.Channel(comm, 0)] == [True]


@ranks(2, env=NO_BUDGET, paths=SHM)
def test_closing_takes_a_timeout(comm):
    for close in tw.Channel.close, lambda *one, **how: asyncio.run(tw.Channel.aclose(*one, **how)):
        if comm.rank == 0:
            channel = tw.Channel(comm, 1)
            channel.send(pattern(LARGE))
            with pytest.warns(RuntimeWarning, match="after 0.02 s with 1 messages undelivered"):
                close(channel, timeout=BRIEF)


@ranks(2, paths=SHM)
def test_a_task_that_fails_or_is_cancelled_in_its_block_does_not_look_like_the_end(comm):
    async def produce(then):
        async with tw.Channel(comm, 1) as channel:
            await channel.asend(1)
            await then()

    async def main():
        if comm.rank == 0:
            with pytest.raises(ZeroDivisionError):
                await produce(lambda: 1 / 0)
            assert await cancelled_after(10, produce(asyncio.Future)) == []
            return
        for reason in "ZeroDivisionError", "CancelledError":
            channel = tw.Channel(comm, 0)
            assert await anext(channel) == 1
            with pytest.raises(tw.PeerLostError, match=reason):
                await anext(channel)

    asyncio.run(main())


@ranks(2, paths=SHM)
def test_a_dropped_end_is_noticed_after_awaits_that_came_to_nothing(comm):
    async def main():
        channel = tw.Channel(comm, 0)
        with pytest.raises(tw.TimeoutError, match="waiting for a value"):
            await channel.arecv(timeout=BRIEF)
        assert await cancelled_after(5, channel.arecv()) == []

    if comm.rank == 1:
        asyncio.run(main())
        comm.side.tell(0)
    else:
        channel = tw.Channel(comm, 1)
        comm.side.hear(1)
        with pytest.raises(tw.PeerLostError, match="dropped"):
            while True:
                channel.send(None)


@ranks(2, paths=BOTH)
def test_an_awaited_value_that_finds_no_memory_stays(comm):
    async def main(channel):
        assert await channel.arecv() == "before"
        with short_of_memory():
            comm.side.tell(0)
            for call in channel.arecv, tw.merge([channel]).arecv, channel.arecv:
                with pytest.raises(MemoryError):
                    await call()
        assert [value.size async for value in channel] == [TOO_LARGE]

    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            channel.send("before")
            comm.side.hear(1)
            channel.send(np.zeros(TOO_LARGE, np.uint8))
        else:
            asyncio.run(main(channel))


@ranks(2, paths=SHM)
def test_error_feedback_counts_only_the_awaits_that_returned(comm):
    x = np.float32([5, 3, 2])

    async def main(channel):
        for count in range(60):
            await cancelled_after(count % 4, channel.asend(x))

    with tw.Channel(comm, 1 - comm.rank, depth=1, codec=codecs.TopK(k=1)) as channel:
        if comm.rank == 0:
            asyncio.run(main(channel))
        else:
            undisturbed = codecs.Encoder(codecs.TopK(k=1))
            assert all((got == codecs.decode(undisturbed.encode(x))).all() for got in channel)
