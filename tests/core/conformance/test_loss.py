"""Promise 6: a death is named and contained."""

import os
import signal
import time

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import (
    BRIEF,
    KIB,
    LARGE,
    MIB,
    NO_BUDGET,
    SMALL,
    in_thread,
    is_pattern,
    pattern,
    ranks,
    until_pending,
)

import tensorwire as tw


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lost_rank(call, *args):
    with pytest.raises(tw.PeerLostError) as caught:
        call(*args)
    assert f"rank {caught.value.rank}" in str(caught.value)
    return caught.value.rank


def check_loss_is_contained(comm, end):
    if comm.rank == 2:
        comm.side.hear(0)
        return end()
    if comm.rank == 1:
        comm.send(comm.recv(0), 0)
        assert lost_rank(comm.recv, 2) == 2 and comm.lost == {2}
        return comm.group([0, 1]).barrier()
    out = np.zeros(3)
    doomed = [comm.irecv(2), comm.irecv_into(out, 2, tw.ANY), comm.isend(pattern(LARGE), 2)]
    blocked = [in_thread(comm.recv, 2), in_thread(comm.send, pattern(LARGE), 2)]
    survivor = comm.irecv(tw.ANY)
    until_pending(comm, 6)
    comm.side.tell(2)
    assert {lost_rank(one.wait) for one in doomed} == {2}
    assert {lost_rank(call.result) for call in blocked} == {2}
    assert comm.lost == {2} and not out.any() and not survivor.done()
    for call, *args in [
        (comm.send, 1, 2),
        (comm.send, pattern(LARGE), 2),
        (comm.isend(1, 2).wait,),
        (comm.recv, 2),
        (comm.recv_into, out, 2),
        (comm.sendrecv, 1, 2, 1),
        (comm.sendrecv, 1, 1, 2, 5),
        (lambda: comm.probe(2, timeout=None),),
        (comm.barrier,),
    ]:
        assert lost_rank(call, *args) == 2
    comm.send(pattern(LARGE), 1)
    assert is_pattern(survivor.wait(), LARGE)
    return comm.group([0, 1]).barrier()


@ranks(3, env=NO_BUDGET, killed=[2])
def test_a_kill_fails_only_what_needs_that_rank(comm):
    check_loss_is_contained(comm, die)


@ranks(3, env=NO_BUDGET)
def test_a_close_fails_only_what_needs_that_rank(comm):
    check_loss_is_contained(comm, comm.close)


@ranks(2, killed=[0])
def test_what_had_fully_arrived_stays_receivable(comm):
    sizes = [SMALL, 20 * KIB, LARGE, 0, LARGE]
    if comm.rank == 0:
        for seed, nbytes in enumerate(sizes):
            comm.send(pattern(nbytes, seed), 1)
        comm.send(None, 1, 1)
        comm.side.hear(1)
        comm.send("last words", 1)
        die()
    comm.recv(0, 1)
    wait_until(lambda: comm._unmatched()[0][-1].is_stored)
    comm.side.tell(0)
    wait_until(lambda: comm.lost)
    assert comm.probe(0).nbytes == SMALL
    for seed, nbytes in enumerate(sizes):
        comm.recv_into(out := np.zeros(nbytes, np.uint8), tw.ANY if seed % 2 else 0)
        assert is_pattern(out, nbytes, seed)
    assert comm.recv() == "last words"
    assert lost_rank(comm.recv) == 0 and comm.probe() is None


@ranks(2, env=NO_BUDGET, killed=[0])
def test_an_offer_dies_with_its_sender_and_what_followed_it_stays(comm):
    if comm.rank == 0:
        comm.isend(pattern(LARGE), 1)
        comm.send("after", 1, 1)
        return
    comm.probe(0, 1, timeout=None)
    comm.side.kill(0)
    out = np.zeros(LARGE, np.uint8)
    assert lost_rank(comm.recv_into, out, 0) == 0 and not out.any()
    assert comm.recv(0, tw.ANY) == "after"


@pytest.mark.parametrize("victim", ["sender", "receiver"])
@ranks(2, killed=[0])
def test_a_death_in_mid_stream_never_gives_a_torn_message(comm, victim):
    arrays = [np.full(8 * MIB, fill, np.uint8) for fill in (1, 2)]
    out = np.zeros(8 * MIB, np.uint8)

    def stream():
        for number in range(10**6):
            if comm.rank == ["sender", "receiver"].index(victim):
                comm.send(arrays[number % 2], 1 - comm.rank)
            else:
                comm.recv_into(out, 1 - comm.rank)
                assert out.min() == out.max() == number % 2 + 1
            if number == 3 and comm.rank == 1:
                in_thread(comm.side.kill, 0)

    assert lost_rank(stream) == 0


@ranks(3, killed=[1, 2])
def test_any_raises_once_every_other_member_is_lost_and_nothing_fits(comm):
    if comm.rank > 0:
        return comm.send(comm.rank, 0, 1)
    for peer in (1, 2):
        comm.probe(peer, 1, timeout=None)
    request = comm.irecv()
    comm.side.kill(1)
    wait_until(lambda: comm.lost)
    with pytest.raises(tw.TimeoutError):
        request.wait(BRIEF)
    comm.side.kill(2)
    assert lost_rank(request.wait) in (1, 2) and comm.lost == {1, 2}
    assert {comm.recv(tag=1), comm.recv(tag=1)} == {1, 2}
    comm.send("own", 0)
    assert comm.recv() == "own"
    assert lost_rank(comm.recv) in (1, 2)


@ranks(1)
def test_any_waits_at_size_one(comm):
    with pytest.raises(tw.TimeoutError):
        comm.recv(timeout=BRIEF)


@ranks(2, env={"TENSORWIRE_HOST_TIMEOUT": "0.3"})
def test_a_stopped_rank_is_not_lost_even_past_the_host_timeout(comm):
    comm.side.meet()
    if comm.rank == 1:
        assert all(is_pattern(comm.recv(), 30 * KIB, seed) for seed in range(300))
        return
    with comm.side.stopped(1):
        sends = [comm.isend(pattern(30 * KIB, seed), 1) for seed in range(300)]
        time.sleep(1 if comm.side.over_tcp else BRIEF)
        assert not comm.lost
    tw.wait_all(sends)
