"""The second half of promise 5: `close()`. Exits are in test_exiting.py."""

import time
from unittest import mock

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import (
    BRIEF,
    KIB,
    LARGE,
    NO_BUDGET,
    SMALL,
    ctrl_c_during,
    in_thread,
    is_pattern,
    pattern,
    ranks,
    until_pending,
)

import tensorwire as tw


@ranks(1, paths=["shm"], joins=False)
def test_close_does_not_wait_for_a_status_thread_that_died_as_it_began(side):
    with mock.patch("_thread.start_new_thread") as start:  # As when it finds no memory.
        comm = side.join()
    comm.close()
    assert start.called and comm.closed


@ranks(2, env=NO_BUDGET)
def test_close_waits_until_each_send_has_reached_its_peer(comm):
    sizes = [SMALL, LARGE, *[20 * KIB] * 100, LARGE]
    if comm.rank == 0:
        for seed, nbytes in enumerate(sizes):
            comm.isend(pattern(nbytes, seed), 1)
        comm.side.tell(1)
        comm.close()
        return
    comm.side.hear(0)
    time.sleep(5 * BRIEF)
    assert all(is_pattern(comm.recv(0), nbytes, seed) for seed, nbytes in enumerate(sizes))
    with pytest.raises(tw.PeerLostError):
        comm.recv(0)


@ranks(2)
def test_buffered_messages_survive_a_close_with_unread_input(comm):
    comm.side.meet()
    if comm.rank == 1:
        comm.send(pattern(20 * KIB), 0)
        comm.side.tell(0)
        comm.side.hear(0)
        assert all(is_pattern(comm.recv(0), 20 * KIB, seed) for seed in range(45))
        return
    comm.side.hear(1)
    with comm.side.stopped(1):
        for seed in range(45):
            comm.send(pattern(20 * KIB, seed), 1)
    comm.close()  # The peer makes no call until this has returned.
    comm.side.tell(1)


@ranks(2, env=NO_BUDGET)
def test_close_cancels_receives_and_wakes_other_threads(comm):
    if comm.rank == 1:
        return
    group, out = comm.group([0, 1]), np.zeros(3)
    requests = [comm.irecv(), comm.irecv_into(out), group.irecv()]
    blocked = [
        in_thread(comm.probe, timeout=None),
        in_thread(requests[0].wait),
        in_thread(tw.wait_all, requests),
        in_thread(comm.recv, timeout=None),
        in_thread(comm.recv_into, out),
        in_thread(comm.send, pattern(LARGE), 1),
        in_thread(comm.sendrecv, 1, 1, 1),
        in_thread(group.recv),
    ]
    until_pending(comm, 8)
    blocked.append(in_thread(comm.barrier))
    comm.close()
    assert [type(call.exception()) for call in blocked] == [tw.ClosedError] * len(blocked)
    assert all(request.done() for request in requests)


@ranks(2, env=NO_BUDGET)
def test_abort_does_not_wait_for_a_stopped_peer_and_wakes_other_threads(comm):
    comm.timeout = None
    if comm.rank == 1:
        comm.side.hear(0)
        with pytest.raises(tw.PeerLostError):
            comm.recv(0, tag=1)
        return
    with comm.side.stopped(1):
        sending, blocked = comm.isend(pattern(LARGE), 1), in_thread(comm.recv, 1)
        until_pending(comm, 2)
        comm.abort()
        assert comm.closed and type(blocked.exception()) is tw.ClosedError
        with pytest.raises(tw.ClosedError):
            sending.wait()
    comm.abort()
    comm.close()
    comm.side.tell(1)


@ranks(2, env=NO_BUDGET)
def test_aborting_a_group_leaves_its_parent_open(comm):
    group = comm.group([0, 1])
    if comm.rank == 0:
        group.isend(pattern(LARGE), 1)
        group.abort()
    else:
        with pytest.raises(tw.PeerLostError):
            group.recv(0, tag=1)
    assert comm.all_gather(comm.rank) == [0, 1]


@ranks(2)
def test_closing_an_aborted_group_does_not_wait_for_a_transfer_that_is_under_way(comm):
    group = comm.group([0, 1])
    large = np.broadcast_to(np.ones(KIB * KIB, np.uint8), (128, KIB * KIB))
    out = np.ndarray(large.shape, np.uint8, comm.side.shared_memory(large.nbytes))
    if comm.rank == 1:
        group.recv_into(out)
        return
    request = group.isend(large, 1)
    while not out[0, 0]:
        pass
    with comm.side.stopped(1):
        group.abort()
        in_thread(group.close).result(timeout=5)
    request.wait()  # It goes on over the parent's link.


@ranks(2)
def test_every_call_on_a_closed_communicator_raises(comm):
    group = comm.group([0, 1])
    comm.send("kept", comm.rank)
    finished = comm.irecv(comm.rank)
    comm.send("never received", comm.rank)
    for closer in [in_thread(comm.close) for _ in range(3)]:
        closer.result()
    for one in (comm, group):
        assert one.closed and one.size == 2
        for call, *args in [
            (one.send, 1, 0),
            (one.isend, 1, 0),
            (one.sendrecv, 1, 0, 0),
            (one.recv,),
            (one.recv_from,),
            (one.irecv,),
            (one.probe,),
            (one.barrier,),
            (one.recv_into, np.zeros(1)),
            (one.irecv_into, np.zeros(1)),
            (one.group, [0, 1]),
        ]:
            with pytest.raises(tw.ClosedError):
                call(*args)
        one.close()
    assert finished.wait() == "kept"


@ranks(2, env=NO_BUDGET)
def test_ranks_that_close_with_sends_to_each_other_do_not_wait(comm):
    requests = [comm.isend(pattern(LARGE), peer) for peer in (0, 1)]
    comm.side.meet()
    comm.close()
    assert all(request.done() for request in requests)


@ranks(2, env=NO_BUDGET, killed=[1])
def test_close_stops_waiting_when_the_peer_dies(comm):
    if comm.rank == 0:
        request = comm.isend(pattern(LARGE), 1)
        closing = in_thread(comm.close)
        wait_until(lambda: comm.closed)
        comm.side.meet()
        comm.side.kill(1)
        closing.result()
        with pytest.raises(tw.PeerLostError):
            request.wait()
    else:
        comm.side.meet()


@pytest.mark.slow
@pytest.mark.parametrize("why", ["timeout", "exception", "ctrl-c"])
@ranks(2, env=NO_BUDGET)
def test_a_send_that_close_gives_up_is_named_and_never_arrives(comm, why):
    if comm.rank == 1:
        comm.side.hear(0)
        with pytest.raises(tw.PeerLostError):
            comm.recv(0, 7)
        return
    request = comm.isend(pattern(LARGE), 1, 7)
    seconds = {"timeout": BRIEF, "exception": 1, "ctrl-c": None}[why]
    if why == "ctrl-c":
        ctrl_c_during(lambda: comm.close())
    else:
        with pytest.warns(RuntimeWarning, match=f"after {seconds} s.*rank 1 on tag 7"):
            if why == "timeout":
                comm.timeout = BRIEF  # Joining would not be safe with so little time.
                comm.close()
            else:
                with pytest.raises(ZeroDivisionError), comm:
                    raise ZeroDivisionError
    with pytest.raises(tw.ClosedError):
        request.wait()
    comm.side.tell(1)
