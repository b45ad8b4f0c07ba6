"""A shortage of memory costs time or a MemoryError, and never a message, a peer or the process."""

import contextlib
import time

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import KIB, MIB, NO_BUDGET, in_thread, is_pattern, pattern, ranks
from support.shortage import out_of_memory, room_for

import tensorwire as tw
from tensorwire import _core


@pytest.mark.parametrize("nbytes", [20 * KIB, 100 * KIB, 400 * KIB, 8 * MIB])
@ranks(2)
def test_a_message_that_finds_no_memory_stays_and_holds_up_no_other(comm, nbytes):
    is_short = comm.side.shared_memory(1)  # Telling would need memory.
    if comm.rank == 0:
        wait_until(lambda: is_short[0])
        sending = comm.isend(pattern(nbytes), 1)
        comm.send(np.arange(3), 1, 1)
        return sending.wait()
    behind = np.zeros(3, int)
    with out_of_memory():
        is_short[0] = 1
        with pytest.raises(MemoryError):
            comm.recv(0)
        comm.recv_into(behind, 0, 1)
    assert behind.tolist() == [0, 1, 2]
    assert is_pattern(comm.recv(0), nbytes)
    assert not comm.lost


@ranks(2)
def test_requests_run_by_themselves_with_no_heap_at_all(comm):
    sent = np.arange(4_000_000, dtype="f4").reshape(2000, 2000).T
    filled = np.zeros_like(sent, order="C")
    is_short = comm.side.shared_memory(1)
    if comm.rank == 1:
        wait_until(lambda: is_short[0])
        assert np.array_equal(comm.recv(0), sent)
        comm.send(sent, 0)
        is_short[0] = 0
        return
    requests = [comm.isend(sent, 1), comm.irecv_into(filled, 1)]
    with out_of_memory(smallest=16):
        is_short[0] = 1
        while is_short[0]:
            time.sleep(0.01)
    tw.wait_all(requests)
    assert np.array_equal(filled, sent)


@ranks(1, paths=["shm"])
def test_a_thread_that_has_never_raised_can_do_so_with_no_heap_at_all(comm):
    def receive():
        comm.send(np.ones(1000), 0)
        with pytest.raises(MemoryError), out_of_memory(smallest=16):
            comm.recv(0)
        return comm.recv(0).sum()

    assert in_thread(receive).result() == 1000


@pytest.mark.parametrize("spare", [1 * MIB, 12 * MIB])
@ranks(2, env=NO_BUDGET)
def test_a_flood_of_sends_ends_in_memory_error_and_all_before_it_arrive(comm, spare):
    if comm.rank == 1:
        count = comm.side.hear(0)
        assert [comm.recv(0) for _ in range(count + 1)] == [*range(count), "end"]
        return
    count = 0
    with comm.side.stopped(1), room_for(spare), pytest.raises(MemoryError):
        while True:
            comm.isend(count, 1)
            count += 1
    comm.side.tell(1, count)
    comm.send("end", 1)


@pytest.mark.slow
@ranks(2, env=NO_BUDGET)
def test_a_flood_of_offers_waits_for_memory_and_a_call_behind_it_says_so(comm):
    count, taken, one = 20_000, 0, np.zeros(1, int)
    is_short = comm.side.shared_memory(1)
    if comm.rank == 0:
        wait_until(lambda: is_short[0])
        requests = [comm.isend(np.array([number]), 1) for number in range(count)]
        comm.send("behind", 1, 1)
        return tw.wait_all(requests)
    with out_of_memory():
        is_short[0] = 1
        with pytest.raises(MemoryError):
            comm.recv(0, 1)
        with pytest.raises(MemoryError):  # Sooner or later, at one whose payload is behind too.
            while True:
                comm.recv_into(one, 0)
                assert one[0] == taken
                taken += 1
    assert [comm.recv(0)[0] for _ in range(taken, count)] == [*range(taken, count)]
    assert comm.recv(0, 1) == "behind"


@ranks(2, env=NO_BUDGET)
def test_dropped_arrays_make_way_for_a_message_of_another_size(comm):
    sizes = [40 * MIB, 50 * MIB, 60 * MIB, 70 * MIB]
    if comm.rank == 0:
        array = np.ones(max(sizes), "u1")
        for nbytes in sizes:
            comm.send(array[:nbytes], 1)
        return
    comm.recv(0)
    with room_for(max(sizes) + 10 * MIB - _core.recycled_bytes()):
        assert [comm.recv(0).nbytes for _ in sizes[1:]] == sizes[1:]
        # Nor are they kept from the program.
        assert np.empty(max(sizes), "u1").nbytes == max(sizes)


@ranks(2)
def test_ranks_that_send_first_go_on_once_there_is_memory(comm):
    array, peer = pattern(8 * MIB), 1 - comm.rank
    comm.side.meet()
    with room_for(MIB):
        comm.side.meet()
        sending = comm.isend(array, peer)
        wait_until(lambda: comm.probe(peer))
        with pytest.raises(tw.TimeoutError):
            sending.wait(0.05)
        comm.side.meet()
    sending.wait()
    assert is_pattern(comm.recv(peer), 8 * MIB)


@ranks(2)
def test_a_collective_whose_result_finds_no_memory_is_not_taken_for_the_next(comm):
    if comm.rank == 0:
        comm.broadcast(bytes(100 * MIB))
        with pytest.raises(tw.Error, match="rank 1 could not take the result of broadcast"):
            comm.broadcast("next")
            comm.barrier()
        return
    with room_for(150 * MIB), pytest.raises(MemoryError):  # The message fits, and no copy of it.
        comm.broadcast()
    with pytest.raises(tw.Error, match="could not take the result"):
        comm.broadcast()


@ranks(1, paths=["shm"])
def test_many_plans_can_be_made_with_only_small_blocks_left(comm):
    plans = [None] * 1000
    with out_of_memory(), contextlib.suppress(MemoryError):
        for index in range(len(plans)):
            plans[index] = _core.Plan("barrier()", "", [])
    assert comm._run(plans[0], ()) == []


@ranks(1, paths=["shm"])
def test_no_memory_for_a_groups_members_is_an_error(comm):
    # So many, that only their native copy finds no room.
    members, group = (0,) * (16 * MIB), tw.Communicator.__new__(tw.Communicator)
    with pytest.raises(MemoryError), room_for(MIB):
        _core.Endpoint.__init__(group, comm._world.engine, 2, members, None, False, None)
    assert comm.group([0]).sendrecv("on", 0, 0) == "on"


@ranks(2)
def test_a_collective_that_cannot_start_can_be_called_again(comm):
    array = np.ones(MIB)
    if comm.rank == 0:
        tw.lowlevel.prepare.all_reduce(comm, array, "sum")
        with out_of_memory(), pytest.raises(MemoryError):
            comm.all_reduce(array)
    assert (comm.all_reduce(array) == 2).all()
