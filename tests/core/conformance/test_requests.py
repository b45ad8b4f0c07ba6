"""Requests, `wait_all`, `wait_any` and asyncio, and the first half of promise 5."""

import asyncio
import ctypes
import gc
import os
import sys
import weakref

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import (
    BRIEF,
    LARGE,
    MIB,
    NO_BUDGET,
    SMALL,
    ctrl_c_during,
    in_thread,
    is_pattern,
    pattern,
    ranks,
)

import tensorwire as tw

both_sizes = pytest.mark.parametrize("nbytes", [SMALL, LARGE])


@pytest.mark.parametrize("busy", ["sender", "receiver"])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@ranks(2)
def test_requests_advance_while_python_holds_the_gil(comm, busy, step):
    nbytes, peer = 16 * MIB, 1 - comm.rank
    array = np.zeros(nbytes * step, np.uint8)[::step]
    if comm.rank == 0:
        array[:] = pattern(nbytes)
    fifo = comm.side.folder / "finished"
    if comm.rank == 0:
        os.mkfifo(fifo)
    comm.side.meet()
    finished = os.open(fifo, os.O_RDWR)
    request = comm.isend(array, peer) if comm.rank == 0 else comm.irecv_into(array, peer)
    if comm.rank == ["sender", "receiver"].index(busy):
        # A call through PyDLL keeps the GIL for as long as it blocks.
        assert ctypes.PyDLL(None).read(finished, ctypes.create_string_buffer(1), 1) == 1
        request.wait()
    else:
        request.wait()
        os.write(finished, b"x")
    assert is_pattern(array, nbytes)


@ranks(2)
def test_64_mebibytes_arrive_while_their_sender_runs_pure_python(comm):
    arrived = comm.side.shared_memory(1)
    if comm.rank == 0:
        request = comm.isend(pattern(64 * MIB), 1)
        while not arrived[0]:
            pass
        return request.wait()
    assert is_pattern(comm.recv(), 64 * MIB)
    arrived[0] = 1


@both_sizes
@ranks(2)
def test_a_request_whose_handle_was_dropped_completes(comm, nbytes):
    if comm.rank == 0:
        array = pattern(nbytes)
        alive = weakref.ref(array)
        for value in (array, "swallowed", "kept"):
            comm.isend(value, 1)
        del array
        gc.collect()
        pattern(nbytes, 1)  # This would reuse the array's memory if that had been freed.
        comm.side.tell(1)
        comm.recv(1)
        wait_until(lambda: comm.probe() is None and alive() is None)
        return
    comm.side.hear(0)
    out = np.zeros(nbytes, np.uint8)
    comm.irecv_into(out)
    comm.irecv()
    gc.collect()
    assert comm.recv() == "kept"
    wait_until(lambda: is_pattern(out, nbytes))
    comm.send(None, 0)


@both_sizes
@ranks(2)
def test_done_is_truthful_and_wait_can_be_repeated(comm, nbytes):
    if comm.rank == 0:
        comm.side.hear(1)
        requests = [comm.isend(pattern(nbytes), 1) for _ in range(2)]
        wait_until(lambda: all(request.done() for request in requests))
        assert [request.wait(0) for request in requests * 2] == [None] * 4
        return
    out = np.zeros(nbytes, np.uint8)
    filling, allocating = comm.irecv_into(out), comm.irecv()
    assert filling.done() is False and filling.status is None
    comm.side.tell(0)
    while not filling.done():
        pass
    assert is_pattern(out, nbytes) and filling.wait(0) == filling.wait(0) == filling.status
    values = [future.result() for future in [in_thread(allocating.wait) for _ in range(3)]]
    assert all(value is allocating.wait() for value in values) and is_pattern(values[0], nbytes)
    assert allocating.done() is True and allocating.cancel() is False


@ranks(2, env=NO_BUDGET)
def test_a_cancel_from_another_thread_ends_the_wait(comm):
    for request in (comm.irecv(tag=1), comm.isend(pattern(LARGE), 1 - comm.rank)):
        waiter = in_thread(request.wait)
        assert request.cancel()
        assert "cancelled" in str(waiter.exception())


def pair_of(comm, kind):
    """Two communicators to put requests on."""
    if kind == "one":
        return comm, comm
    return comm, comm.group([0, 1]) if kind == "group" else comm.side.join("second")


kinds = pytest.mark.parametrize("kind", ["one", "group", "two"])


@kinds
@ranks(2)
def test_wait_all_returns_the_results_in_the_order_given(comm, kind):
    first, second = pair_of(comm, kind)
    peer, out = 1 - comm.rank, np.zeros(LARGE, np.uint8)
    assert tw.wait_all([]) == []
    requests = [first.irecv(peer, 1), second.irecv_into(out, peer, 2), second.irecv(peer, 3)]
    requests += [second.isend("c", peer, 3), second.isend(pattern(LARGE), peer, 2)]
    requests += [first.isend("a", peer, 1), requests[0]]
    results = tw.wait_all(iter(requests))
    assert results == ["a", requests[1].status, "c", None, None, None, "a"]
    assert is_pattern(out, LARGE)


@kinds
@ranks(2)
def test_wait_all_raises_the_first_failure_and_leaves_the_rest_running(comm, kind):
    first, second = pair_of(comm, kind)
    if comm.rank == 0:
        comm.side.hear(1)
        second.send("no array", 1, 2)
        comm.side.hear(1)
        first.send("late", 1, 1)
    else:
        requests = [first.irecv(0, 1), second.irecv_into(np.zeros(1), 0, 2)]
        with pytest.raises(tw.TimeoutError, match="tag 1"):
            tw.wait_all(requests, timeout=BRIEF)
        ctrl_c_during(lambda: tw.wait_all(requests))
        comm.side.tell(0)
        with pytest.raises(tw.MismatchError):
            tw.wait_all(requests)
        assert not requests[0].done()
        comm.side.tell(0)
        assert requests[0].wait() == "late"
    comm.side.meet()


@kinds
@ranks(2)
def test_wait_any_returns_the_first_to_finish_or_fail(comm, kind):
    first, second = pair_of(comm, kind)
    if comm.rank == 0:
        for to, tag in [(second, 2), (first, 3), (first, 1)]:
            comm.side.hear(1)
            to.send(tag, 1, tag)
    else:
        requests = [first.irecv(0, 1), second.irecv(0, 2), first.irecv_into(np.zeros(1), 0, 3)]
        with pytest.raises(tw.TimeoutError):
            tw.wait_any(requests, timeout=BRIEF)
        left = [*requests]
        for index in (1, 2, 0):
            comm.side.tell(0)
            assert tw.wait_any(left) is requests[index]
            left.remove(requests[index])
        assert tw.wait_any(requests) is requests[1]
    comm.side.meet()


@ranks(2)
def test_many_requests_are_awaited_without_a_thread_or_a_timer_each(comm):
    async def main():
        peer, loop = 1 - comm.rank, asyncio.get_running_loop()
        threads = len(os.listdir("/proc/self/task"))
        receives = asyncio.gather(*[comm.irecv(peer, tag) for tag in range(300)])
        await asyncio.sleep(BRIEF)
        assert len(os.listdir("/proc/self/task")) == threads
        assert not loop._scheduled and not loop._ready
        comm.side.meet()
        for tag in range(300):
            assert (
                await comm.isend(pattern(LARGE if tag % 50 == 0 else SMALL, tag), peer, tag) is None
            )
        for tag, array in enumerate(await receives):
            assert is_pattern(array, LARGE if tag % 50 == 0 else SMALL, tag)

    for _ in range(2):  # A second loop works as well as the first.
        asyncio.run(main())


@ranks(2, env=NO_BUDGET)
def test_cancelling_an_await_cancels_the_request(comm):
    async def main():
        peer = 1 - comm.rank
        for request in (comm.irecv(peer), comm.isend(pattern(LARGE), peer, 1)):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(request, BRIEF)
            assert request.done() and request.status is None
        comm.side.meet()
        comm.send("late", peer)
        assert await comm.irecv(peer, tw.ANY) == "late"

    asyncio.run(main())


@ranks(2)
def test_the_result_stays_if_an_await_is_cancelled_too_late(comm):
    async def main():
        request = comm.irecv()
        task = asyncio.ensure_future(request)
        await asyncio.sleep(0)
        comm.side.meet()
        comm.send(pattern(LARGE), 1 - comm.rank)
        wait_until(request.done)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert is_pattern(request.wait(0), LARGE) and await request is request.wait(0)

    asyncio.run(main())


@ranks(2, killed=[1])
def test_an_await_raises_what_the_call_would(comm):
    async def main():
        with pytest.raises(tw.MismatchError):
            await comm.irecv_into(np.zeros(1), 1)
        asyncio.get_running_loop().call_soon(comm.side.kill, 1)
        with pytest.raises(tw.PeerLostError):
            await comm.irecv(1, 1)
        asyncio.get_running_loop().call_soon(comm.close)
        with pytest.raises(tw.ClosedError):
            await comm.irecv(0)

    asyncio.run(main()) if comm.rank == 0 else comm.send("no array", 0)


@ranks(2)
def test_event_loops_and_blocking_calls_share_a_communicator(comm):
    peer = 1 - comm.rank

    async def echo(tag):
        for number in range(100):
            await comm.isend(number, peer, tag)
            assert await comm.irecv(peer, tag) == number

    loops = [in_thread(asyncio.run, echo(tag)) for tag in (1, 2)]
    assert [comm.sendrecv(number, peer, peer) for number in range(100)] == [*range(100)]
    for loop in loops:
        loop.result()


@ranks(2)
def test_a_memory_monitor_never_finds_the_results_of_wait_all_half_made(comm):
    count, seen = 37, []

    def monitor(frame, event, argument):
        if event == "call" and len(seen) < 3:
            seen.append([[*x] for x in gc.get_objects() if type(x) is list and len(x) == count])

    requests = [comm.iall_reduce(np.ones(2)) for _ in range(count)]
    sys.setprofile(monitor)
    results = tw.wait_all(requests)
    sys.setprofile(None)
    assert seen and gc.is_tracked(results) and np.sum(results) == 4 * count
