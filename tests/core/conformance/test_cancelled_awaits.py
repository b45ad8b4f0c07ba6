"""Promise 4 under asyncio: after a cancelled await, the next receive gets the message."""

import asyncio
import contextlib
import gc
import random
import time

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, KIB, LARGE, NO_BUDGET, in_thread, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire._comm.completion import Watcher


async def awaited(request):
    return await request


def arrive(comm, request, *values):
    """Without letting the event loop run."""
    for value in values:
        comm.send(value, comm.rank)
    wait_until(request.done)


async def until_cancelled(awaitable):
    with pytest.raises(asyncio.CancelledError):
        await awaitable


async def cancel_too_late(comm, request, *values):
    task = asyncio.ensure_future(request)
    if values:
        await asyncio.sleep(0)
        arrive(comm, request, *values)
    task.cancel()
    await until_cancelled(task)


async def by_timeout(request):
    async with asyncio.timeout(None) as limit:
        limit.reschedule(asyncio.get_running_loop().time())
        return await request


async def by_task_group(request):
    with contextlib.suppress(asyncio.CancelledError):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(request)
    return task.result()  # It may have returned before the group passed the cancel on.


WRAPPERS = [
    lambda request: request,
    awaited,
    by_timeout,
    by_task_group,
    lambda request: asyncio.wait_for(request, 60),
    lambda request: asyncio.wait_for(request, 0),
    lambda request: asyncio.wait_for(awaited(request), 60),
]


@ranks(1)
def test_a_cancel_at_any_step_of_the_loop_loses_nothing(comm):
    async def trial(wrap, arrives_at, cancelled_at):
        async def receive():
            return await wrap(comm.irecv())

        task = asyncio.create_task(receive())
        for step in range(8):
            if step == arrives_at:
                comm.send("first", 0)
                comm.send("second", 0)
            if step == cancelled_at:
                task.cancel()
            await asyncio.sleep(0)
        got = []
        with contextlib.suppress(asyncio.CancelledError, TimeoutError):
            got.append(await task)
        while comm.probe():
            got.append(comm.recv())
        return got

    async def main():
        for number, wrap in enumerate(WRAPPERS):
            for arrives_at in range(5):
                for cancelled_at in range(8):
                    got = await trial(wrap, arrives_at, cancelled_at)
                    assert got == ["first", "second"], (number, arrives_at, cancelled_at)

    asyncio.run(main())


@ranks(1)
def test_a_task_that_is_cancelled_before_it_runs_loses_nothing(comm):
    async def main():
        for sent_before in (0, 1, 2):
            for number in range(sent_before):
                comm.send(number, 0)
            both = asyncio.gather(comm.irecv(), comm.irecv())
            both.cancel()
            await until_cancelled(both)
            for number in range(sent_before, 3):
                comm.send(number, 0)
            assert [comm.recv(timeout=0) for _ in range(3)] == [0, 1, 2]

    asyncio.run(main())


@ranks(1)
def test_messages_return_in_order_as_soon_as_their_tasks_are_cancelled(comm):
    async def main():
        requests = [comm.irecv() for _ in range(6)]
        tasks = [asyncio.create_task(awaited(request)) for request in requests]
        await asyncio.sleep(0)
        arrive(comm, requests[3], *range(4))
        for index in (2, 0, 5, 3, 4, 1):
            tasks[index].cancel()
        comm.send(4, 0)
        assert [comm.recv(timeout=0) for _ in range(5)] == [*range(5)]
        await asyncio.wait(tasks)
        assert comm.probe() is None

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(3))
@ranks(1)
def test_many_messages_return_to_their_places_among_others(comm, seed):
    chance = random.Random(seed)
    tags = [chance.randrange(4) for _ in range(300)]

    async def main():
        comm.probe(tw.ANY, 0)  # So that messages are filed under this wildcard too.
        requests = [comm.irecv(0, tag) for tag in tags[:200] if tag != 3]
        tasks = [asyncio.create_task(awaited(request)) for request in requests]
        await asyncio.sleep(0)
        for number, tag in enumerate(tags):
            comm.send(number, 0, tag)
        assert all(request.done() for request in requests)
        for task in chance.sample(tasks, len(tasks)):
            task.cancel()
        await asyncio.wait(tasks)
        assert all(request.status is not None for request in requests)

    asyncio.run(main())
    left = dict(enumerate(tags))
    while left:
        wanted = chance.choice([tw.ANY, chance.choice([*left.values()])])
        oldest = next(number for number, tag in left.items() if wanted in (tag, tw.ANY))
        assert comm.recv(chance.choice([0, tw.ANY]), wanted, timeout=0) == oldest
        del left[oldest]


@ranks(1)
def test_a_kept_request_gets_its_own_message_unless_another_receive_has(comm):
    async def main():
        for wait in (tw.Request.wait, lambda request: tw.wait_all([request])[0]):
            first, second = comm.irecv(), comm.irecv()
            await cancel_too_late(comm, second, "a", "b", "c")
            await cancel_too_late(comm, first)
            assert second.done() and second.status.source == 0
            assert wait(second) == "b" == await second
            assert comm.recv() == "a" and first.status is None
            with pytest.raises(tw.ClosedError, match=r"cancelled.*left for the next receive"):
                wait(first)
            assert comm.recv() == "c" and comm.probe() is None

    asyncio.run(main())


@ranks(1)
def test_a_kept_request_has_its_value_after_a_close(comm):
    async def main():
        for closed in (comm.group([0]), comm):
            request = closed.irecv()
            await cancel_too_late(closed, request, "kept")
            closed.close()
            assert request.wait() == "kept"

    asyncio.run(main())


@ranks(1)
def test_a_request_goes_on_for_those_who_still_wait_for_it(comm):
    async def main():
        request = comm.irecv()
        tasks = [asyncio.ensure_future(request) for _ in range(3)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        arrive(comm, request, "shared")
        tasks[1].cancel()
        assert comm.probe() is None and await tasks[2] == "shared"
        await cancel_too_late(comm, comm.irecv(), "next")
        again = asyncio.ensure_future(request)
        again.cancel()
        await until_cancelled(again)
        assert comm.recv() == "next" and comm.probe() is None

        request = comm.irecv()
        thread = in_thread(request.wait)
        wait_until(lambda: comm._pending()[0][0].thread)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0)
        comm.send("for the thread", 0)
        assert thread.result() == "for the thread"

    asyncio.run(main())


@pytest.mark.parametrize("taker", ["irecv", "irecv_into", "kept"])
@ranks(2, env=NO_BUDGET)
def test_nothing_overtakes_a_message_that_is_still_arriving(comm, taker):
    if comm.rank == 0:
        strided = np.repeat(pattern(LARGE), 2)[::2]  # Its payload needs its sender on every path.
        requests = [comm.isend(strided, 1), comm.isend("second", 1), comm.isend(None, 1, 1)]
        return tw.wait_all(requests)

    async def main():
        out = np.zeros(LARGE, np.uint8)
        comm.recv(0, 1)
        with comm.side.stopped(0):
            request, follower = comm.irecv(), comm.irecv()
            for one in (follower, request):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(one, BRIEF if one is request else 0)
            if taker == "kept":
                with pytest.raises(tw.TimeoutError):
                    request.wait(0)
            else:
                request = comm.irecv() if taker == "irecv" else comm.irecv_into(out)
            assert not request.done()
        value = await request
        assert is_pattern(out if taker == "irecv_into" else value, LARGE)
        assert comm.recv() == "second" and comm.probe() is None

    asyncio.run(main())


@ranks(1)
def test_a_message_that_has_filled_its_buffer_is_not_delivered_again(comm):
    out = np.zeros(3)
    request = comm.irecv_into(out)
    asyncio.run(cancel_too_late(comm, request, np.ones(3)))
    assert comm.probe() is None and request.wait().shape == (3,) and out.all()

    async def drop_the_request():
        task = asyncio.ensure_future(comm.irecv_into(out))
        comm.send(np.full(3, 2.0), 0)
        task.cancel()
        await asyncio.wait([task])

    with pytest.warns(RuntimeWarning, match="cancelled too late"):
        asyncio.run(drop_the_request())
        gc.collect()
    assert comm.probe() is None and (out == 2).all()


@ranks(2)
def test_timeouts_that_race_with_a_stream_lose_and_reorder_nothing(comm):
    count, chance = 200, random.Random(comm.rank)
    if comm.rank == 0:
        for number in range(count):
            comm.send((number, np.zeros(chance.choice([0, 40 * KIB, LARGE]), "u1")), 1)
            time.sleep(chance.random() * 3e-4)
        return

    async def main():
        received = []
        while len(received) < count:
            with contextlib.suppress(TimeoutError):
                seconds = chance.choice([0, 1e-5, 1e-3])
                received.append((await asyncio.wait_for(comm.irecv(), seconds))[0])
        assert received == [*range(count)]

    asyncio.run(main())


@ranks(1)
def test_an_interrupt_among_the_wakeups_strands_no_await(comm):
    watcher, woken = Watcher(), []

    def wake(tag):
        woken.append(tag)
        if len(woken) == 1:
            raise KeyboardInterrupt

    for tag in range(3):
        watcher.watch(comm.irecv(0, tag), lambda tag=tag: wake(tag))
        comm.send(None, 0, tag)
    with pytest.raises(KeyboardInterrupt):
        watcher.run_callbacks()
    watcher.wait()
    watcher.run_callbacks()
    assert {*woken} == {0, 1, 2}
