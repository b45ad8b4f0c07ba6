"""Promises 7, 8 and 9: a hang explains itself, waiting is free, and nothing piles up."""

import asyncio
import gc
import os
import time

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, LARGE, NO_BUDGET, in_thread, pattern, ranks

import tensorwire as tw


def timeout_text(call, *args):
    with pytest.raises(tw.TimeoutError) as caught:
        call(*args, timeout=BRIEF)
    return str(caught.value)


@ranks(3, env=NO_BUDGET)
def test_a_timeout_says_who_waited_for_whom_and_what_waits_unmatched(comm):
    if comm.rank == 2:
        comm.send(np.zeros((3, 5), "f4"), 1, 41)
        request = comm.isend({"k": pattern(LARGE)}, 1, 42)
        comm.side.hear(1)
        request.cancel()
    if comm.rank != 1:
        return
    comm.probe(2, 42, timeout=None)
    request = comm.irecv(0, 77)
    for text in [
        timeout_text(comm.recv, 0, 77),
        timeout_text(comm.recv_into, np.zeros(1), 0, 77),
        timeout_text(comm.send, pattern(LARGE), 0, 77),
        timeout_text(comm.sendrecv, 1, 0, 0, 77),
        timeout_text(request.wait),
        timeout_text(tw.wait_all, [request]),
        timeout_text(tw.wait_any, [request]),
    ]:
        first, _, array, tree = text.splitlines()
        assert first.startswith("rank 1 ") and "rank 0 on tag 77" in first
        assert "rank 2 on tag 41" in array and "float32 of shape (3, 5)" in array
        assert "rank 2 on tag 42" in tree and "dict" in tree
    assert "any rank on any tag" in timeout_text(comm.group([1, 0]).recv, tw.ANY, tw.ANY)
    comm.side.tell(2)


@ranks(2)
def test_the_list_is_short_and_puts_the_communicators_own_messages_first(comm):
    group = comm.group([1, 0])
    assert "No messages are waiting" in timeout_text(comm.recv)
    comm.side.meet()
    for tag in range(2000):
        comm.send(tag, 1 - comm.rank, tag + 1)
    group.send("stray", 1 - group.rank, 9)
    group.probe(tag=9, timeout=None)
    lines = timeout_text(group.recv).splitlines()
    assert len(lines) < 20 and "and 1991 more" in lines[-1]
    assert f"from rank {1 - group.rank} on tag 9" in lines[2] and "another group" in lines[3]
    comm.side.meet()


def wakes_and_cpu_seconds():
    wakes = 0
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/status") as status:
            wakes += next(int(line.split()[1]) for line in status if line.startswith("voluntary"))
    return np.array([wakes, time.process_time()])


async def awaited(request):
    await request


@ranks(6, env=NO_BUDGET)
def test_a_waiting_rank_sleeps(comm):
    waits = [
        lambda: comm.recv(5),
        lambda: comm.send(pattern(LARGE), 5),
        lambda: tw.wait_any([comm.irecv(5), comm.irecv(5, 1)]),
        lambda: asyncio.run(awaited(comm.irecv(5))),
        lambda: [thread.result() for thread in [in_thread(comm.recv, 5) for _ in range(2)]],
    ]
    if comm.rank == 5:
        comm.side.meet()
        for peer in (0, 2, 3, 4, 4):
            comm.send(None, peer)
        comm.recv(1)
        return
    waiter = in_thread(waits[comm.rank])
    wait_until(lambda: comm._pending()[1])
    time.sleep(0.1)
    before = wakes_and_cpu_seconds()
    time.sleep(0.5)
    wakes, seconds = wakes_and_cpu_seconds() - before
    # Far above what sleeping takes, and far below what spinning or polling would.
    assert wakes < 200 and seconds < 0.05
    comm.side.meet()
    waiter.result()


@ranks(2, joins=False)
def test_close_gives_back_every_descriptor_thread_and_mapping(side):
    def holdings():
        gc.collect()
        with open("/proc/self/maps") as maps:
            shared = sum("memfd:" in line for line in maps)
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared

    before, closed = holdings(), []
    for _ in range(3):
        with side.join() as comm:
            comm.irecv(tag=1)
            comm.sendrecv(tw.empty(LARGE, "u1"), 1 - comm.rank, tw.ANY)
            asyncio.run(awaited(comm.isend(pattern(LARGE), comm.rank)))
            comm.barrier()
        closed.append(comm)  # Closing is enough, while the object lives on.
    wait_until(lambda: holdings() == before)
