"""Promise 1: order."""

import random

import numpy as np
import pytest
from support.ranks import KIB, LARGE, MIB, NO_BUDGET, in_thread, is_pattern, pattern, ranks

import tensorwire as tw

MIXED = [0, 8, 8, 8, 5 * KIB, 20 * KIB, 100 * KIB, 300 * KIB, MIB + 1]


def numbered(count, seed):
    sizes = random.Random(seed).choices(MIXED, k=count)
    return [
        (number, np.full(nbytes, number % 251, np.uint8)) for number, nbytes in enumerate(sizes)
    ]


def number_of(message):
    number, array = message
    assert (array == number % 251).all()
    return number


@pytest.mark.parametrize("receives", ["posted first", "blocking", "posted last"])
@ranks(2)
def test_sizes_do_not_overtake_each_other(comm, receives):
    count = 150
    if comm.rank == 0:
        if receives == "posted first":
            comm.side.hear(1)
        sends = [comm.isend(message, 1) for message in numbered(count, 0)]
        if receives == "posted last":
            comm.side.tell(1)
        tw.wait_all(sends)
        return
    if receives == "posted last":
        comm.side.hear(0)
    patterns = random.Random(1).choices(
        [(0, 0), (tw.ANY, 0), (0, tw.ANY), (tw.ANY, tw.ANY)], k=count
    )
    if receives == "blocking":
        messages = [comm.recv(*where) for where in patterns]
    else:
        requests = [comm.irecv(*where) for where in patterns]
        if receives == "posted first":
            comm.side.tell(0)
        messages = tw.wait_all(requests)
    assert [*map(number_of, messages)] == [*range(count)]


@ranks(3)
def test_wildcards_keep_each_senders_order_across_tags(comm):
    own = [comm.isend(message, 0, message[0] % 4) for message in numbered(80, comm.rank)]
    if comm.rank == 0:
        seen = {0: [], 1: [], 2: []}
        for _ in range(240):
            message, status = comm.recv_from(tw.ANY, tw.ANY)
            assert status.tag == message[0] % 4
            seen[status.source].append(number_of(message))
        assert seen == {rank: [*range(80)] for rank in range(3)}
    tw.wait_all(own)


@ranks(2, env=NO_BUDGET)
def test_a_wanted_tag_passes_messages_that_wait(comm):
    if comm.rank == 0:
        tw.wait_all([comm.isend(message, 1, message[0]) for message in numbered(100, 2)])
    else:
        for tag in reversed(range(100)):
            assert number_of(comm.recv(0, tag)) == tag


@ranks(2)
def test_tens_of_thousands_of_outstanding_tags(comm):
    tags = range(20_000)
    if comm.rank == 0:
        comm.side.hear(1)
        tw.wait_all([comm.isend(tag, 1, tag) for tag in [*reversed(tags), *tags]])
        return
    posted = [comm.irecv(0, tag) for tag in tags]
    comm.side.tell(0)
    assert tw.wait_all(posted) == [*tags]
    assert [comm.recv(0, tag) for tag in reversed(tags)] == [*reversed(tags)]


@ranks(1)
def test_a_rank_sends_to_itself_in_order(comm):
    for message in numbered(60, 3):
        comm.send(message, 0)
    assert [number_of(comm.recv()) for _ in range(60)] == [*range(60)]


@ranks(2)
def test_threads_keep_their_own_order_on_their_own_tags(comm):
    def send(tag):
        for message in numbered(60, tag):
            comm.send(message, 1 - comm.rank, tag)

    def receive(tag):
        assert [number_of(comm.recv(1 - comm.rank, tag)) for _ in range(60)] == [*range(60)]

    for future in [in_thread(work, tag) for tag in range(4) for work in (send, receive)]:
        future.result()


@ranks(2)
def test_threads_that_share_a_tag_never_interleave_or_repeat(comm):
    def send(thread):
        for seed in range(thread * 10, thread * 10 + 10):
            comm.send((seed, pattern(LARGE // 4, seed)), 1)

    def receive(_):
        messages = [comm.recv() for _ in range(10)]
        assert all(is_pattern(array, LARGE // 4, seed) for seed, array in messages)
        return [seed for seed, _ in messages]

    futures = [in_thread(receive if comm.rank else send, thread) for thread in range(4)]
    results = [future.result() for future in futures]
    if comm.rank == 1:
        assert sorted(seed for seeds in results for seed in seeds) == [*range(40)]


@ranks(2)
def test_a_transfer_does_not_wait_out_a_far_larger_one_on_another_tag(comm):
    large = np.broadcast_to(np.ones(MIB, np.uint8), (128, MIB))
    if comm.rank == 0:
        comm.side.hear(1)
        # Both are queued before any of the payload can move.
        with comm.side.stopped(1):
            requests = [comm.isend(large, 1), comm.isend(pattern(LARGE), 1, 1)]
        return tw.wait_all(requests)
    requests = [comm.irecv_into(np.zeros(large.shape, np.uint8)), comm.irecv(0, 1)]
    comm.side.tell(0)
    tw.wait_all(requests)
    assert tw.wait_any(requests) is requests[1]


@ranks(2)
def test_a_small_message_passes_a_large_one_that_is_under_way(comm):
    large = np.broadcast_to(np.ones(MIB, np.uint8), (128, MIB))
    out = np.ndarray(large.shape, np.uint8, comm.side.shared_memory(large.nbytes))
    if comm.rank == 1:
        requests = [comm.irecv_into(out), comm.irecv(0, 1)]
        tw.wait_all(requests)
        comm.side.tell(0, tw.wait_any(requests) is requests[1])
        return
    request = comm.isend(large, 1)
    while not out[0, 0]:
        pass
    with comm.side.stopped(1):
        half_is_left = not out[64, 0]  # Only a sender that lost its core can come too late.
        comm.send("small", 1, 1)
    request.wait()
    assert comm.side.hear(1) or not half_is_left
