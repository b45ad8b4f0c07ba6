"""Posts on one host: when their readers are late, their senders gone, or their memory reused."""

import os
import signal
import sys

import numpy as np
import pytest
from support.children import DEADLINE, wait_until
from support.collective_cases import FORMS, Case, check_behind_unreceived_messages, shared
from support.footprint import heap_in_use
from support.ranks import BRIEF, KIB, MIB, NO_BUDGET, counter, is_pattern, pattern, ranks

import tensorwire as tw

SHM = ["shm"]
LENT = 200 * KIB


@ranks(3, paths=["shm", "tcp"])
def test_a_root_runs_thousands_of_small_broadcasts_ahead_of_a_late_reader(comm):
    if comm.rank == 2:
        comm.side.hear(0)
    for number in range(1500):
        mine, timeout = (number, 5) if comm.rank == 0 else (-1, DEADLINE)
        assert comm.broadcast(mine, timeout=timeout) == number
        assert comm.broadcast_into(np.full(3, mine), timeout=timeout)[2] == number
    if comm.rank == 0:
        comm.side.tell(2)
    Case("all_reduce", 3, MIB).check(comm)


@ranks(3, paths=SHM, env=NO_BUDGET)
def test_a_root_that_is_far_ahead_is_held_back_and_overwrites_nothing(comm):
    count, nbytes = 200, 30 * KIB
    if comm.rank == 0:
        requests = [comm.ibroadcast_into(pattern(nbytes, number)) for number in range(count)]
        with pytest.raises(tw.TimeoutError):
            requests[-1].wait(timeout=0.1)
        comm.side.tell(2)
        tw.wait_all(requests)
        return
    if comm.rank == 2:
        comm.side.hear(0)
    for number in range(count):
        assert is_pattern(comm.broadcast_into(np.zeros(nbytes, "u1")), nbytes, number)


@pytest.mark.parametrize("ending", ["closes", "is killed"])
def test_what_a_root_posted_is_read_after_it_has_gone(run_comm, ending):
    def check(comm):
        if comm.rank == 0:
            for number in range(20):
                comm.broadcast({"x": pattern(10 * KIB, number)})
            if ending == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            return
        wait_until(lambda: 0 in comm.lost)
        for number in range(20):
            assert is_pattern(comm.broadcast(None)["x"], 10 * KIB, number)
        with pytest.raises(tw.PeerLostError) as caught:
            comm.broadcast(None)
        assert caught.value.rank == 0

    run_comm(3, check, killed=[0] * (ending == "is killed"))


@ranks(3, paths=["shm", "shm-no-attach"], env=NO_BUDGET)
def test_groups_work_while_another_fills_the_areas(comm):
    hog, count = comm.group(range(3)), 80
    if comm.rank < 2:
        arrays = [pattern(30 * KIB, number) for number in range(count)]
        own = comm.group([comm.rank, 2])
        requests = [own.ibroadcast_into(array) for array in arrays]
        requests.append(hog.iall_reduce(np.ones(MIB // 2)))
    else:
        others = [comm.group([rank, 2]) for rank in range(2)]
    for form in FORMS:
        Case(form, 3, 10).check(comm)
        Case(form, 3, 100_000, root=1).check(comm, keep=shared)
    if comm.rank < 2:
        assert (tw.wait_all(requests)[-1] == 3).all()
    else:
        assert (hog.all_reduce(np.ones(MIB // 2)) == 3).all()
        for other in others:
            for number in range(count):
                array = other.broadcast_into(np.zeros(30 * KIB, "u1"))
                assert is_pattern(array, 30 * KIB, number)
    comm.barrier()


@ranks(3, paths=["shm", "tcp"], env=NO_BUDGET)
def test_messages_that_nobody_has_received_hold_up_no_collective(comm):
    check_behind_unreceived_messages(comm, ["all_reduce", "reduce", "broadcast_into", "scan"])


def mappings():
    with open("/proc/self/maps") as lines:
        return sum(" /memfd:" in line for line in lines)


@ranks(3, paths=SHM)
def test_shared_arrays_may_change_between_calls_and_be_replaced(comm):
    for form in FORMS:
        case = Case(form, 3, 90_000, root=2)
        kept = []

        def keep(array, kept=kept):
            kept.append(shared(array))
            return kept[-1]

        case.check(comm, keep=keep)
        for seed in 1, 2, 3:
            arrays = iter(kept)

            def refill(array, arrays=arrays):
                (same := next(arrays))[...] = array
                return same

            Case(form, 3, 90_000, root=2, seed=seed).check(comm, seed == 2, refill)
            for array in kept:
                array[...] = -1  # Every reader is done with it by now.


@ranks(2, paths=SHM, env={"TENSORWIRE_RECYCLE_LIMIT": "0"})
def test_readers_let_go_of_arrays_that_were_freed(comm):
    before = mappings()
    for number in range(40):
        x = shared(pattern(LENT + 4096 * (number % 3)))
        for seed in number, number + 1, number + 2:
            x[:] = pattern(x.size, seed) * (comm.rank == 0)
            assert is_pattern(comm.broadcast_into(x), x.size, seed)
            comm.barrier()
        del x
    wait_until(lambda: mappings() <= before)


@ranks(3, paths=SHM)
def test_an_array_that_was_handed_over_is_lent_like_ones_own(comm):
    given = shared(np.zeros(LENT, "f4"))
    request = comm.isend(given, (comm.rank + 1) % 3, copy=False)
    arrays = [comm.recv((comm.rank - 1) % 3), tw.empty(LENT, "f4"), tw.empty(LENT, "f4")]
    request.wait()
    for number, x in enumerate(arrays * 4):
        x[:] = number + comm.rank
        assert (comm.all_reduce(x) == 3 * number + 3).all()


def until_lent(comm, x):
    """An array is copied until its readers have said that they see it."""
    for _ in range(2):
        comm.broadcast_into(x)
        comm.barrier()


@pytest.mark.parametrize("afterwards", ["overwrites", "frees", "closes"])
@ranks(3, paths=SHM)
def test_a_lender_that_timed_out_gives_a_late_reader_no_wrong_result(comm, afterwards):
    x = shared(pattern(LENT))
    until_lent(comm, x)
    group = comm.group(range(3))
    if comm.rank == 0:
        with pytest.raises(tw.TimeoutError):
            group.broadcast_into(x, timeout=BRIEF)
        x[:] = 0
        if afterwards == "frees":
            x = None
            shared(np.zeros(LENT, "u1"))
        elif afterwards == "closes":
            comm.close()
    comm.side.meet()
    if comm.rank > 0:
        with pytest.raises(tw.Error):
            group.broadcast_into(x)
    comm.side.meet()


@ranks(2, paths=SHM)
def test_a_reader_that_was_stopped_inside_the_call_never_takes_what_was_overwritten(comm):
    """It finds the post before the word that its lender has given up."""
    x = shared(pattern(100 * KIB))
    until_lent(comm, x)
    if comm.rank == 1:
        request = comm.ibroadcast_into(x)
        comm.side.tell(0)
        with pytest.raises(tw.TimeoutError, match="rank 0 timed out"):
            request.wait()
        return
    comm.side.hear(1)
    with comm.side.stopped(1):
        with pytest.raises(tw.TimeoutError):
            comm.broadcast_into(x, timeout=BRIEF)
        x[:] = 0


@ranks(3, paths=SHM)
def test_lenders_that_time_out_at_any_moment_never_cause_a_wrong_result(comm):
    x, count = tw.empty(MIB // 4, "i4"), 0
    for number, form in enumerate(["all_reduce", "broadcast_into"] * 30):
        group = comm.group(range(3))
        x[:] = number
        timeout = 2e-5 * number if comm.rank == 0 and number < 56 else 60
        comm.barrier()
        try:
            getattr(group, form)(x, timeout=timeout)
            assert (x == number * (3 if form == "all_reduce" else 1)).all()
            count += 1
        except tw.TimeoutError:
            pass
        x[:] = -1
        comm.barrier()
    assert count >= 4


@ranks(3, paths=SHM)
def test_the_root_of_a_small_broadcast_does_not_wait_for_readers_of_a_shared_array(comm):
    x = shared(pattern(20 * KIB))
    until_lent(comm, x)
    if comm.rank == 0:
        comm.broadcast_into(x, timeout=2)
    comm.side.meet()
    if comm.rank > 0:
        assert is_pattern(comm.broadcast_into(np.zeros_like(x)), x.size)


@pytest.mark.slow
@ranks(3, paths=SHM)
def test_10_000_groups_have_collectives_under_way_at_once(comm):
    def use_groups():
        groups = [comm.group(range(3)) for _ in range(10_000)]
        order = [*enumerate(groups)][:: -1 if comm.rank == 1 else 1]
        requests = [group.iall_reduce(np.full(100, number)) for number, group in order]
        for (number, _), total in zip(order, tw.wait_all(requests), strict=True):
            assert (total == 3 * number).all()
        comm.barrier()

    use_groups()
    heap, objects = heap_in_use(), sys.getallocatedblocks()
    for _ in range(3):
        use_groups()
    assert heap_in_use() < heap + 16 * MIB and sys.getallocatedblocks() < objects + 10_000


@ranks(2, paths=SHM)
def test_posts_for_groups_that_were_dropped_unread_give_their_room_back(comm):
    for _ in range(300):
        group = comm.group([0, 1])
        if comm.rank == 0:
            group.broadcast_into(pattern(30 * KIB))
        comm.barrier()
        group.close()
    Case("all_reduce", 2, MIB).check(comm)


@pytest.mark.parametrize("form", ["all_reduce", "all_gather", "all_gather_into", "all_to_all_into"])
@ranks(2, paths=SHM)
def test_two_ranks_try_both_routes_for_a_swap_and_get_the_same_results(comm, form):
    peer = 1 - comm.rank
    for seed in range(40):
        Case(form, 2, 25_001, seed=seed).check(comm)
    assert 0 < counter(comm, "streamed", peer) < counter(comm, "messages_received", peer)


@ranks(2, paths=SHM)
def test_a_large_broadcast_between_two_ranks_is_taken_in_whole_by_a_blocked_one(comm):
    if comm.rank == 0:
        comm.broadcast_into(pattern(8 * MIB, 1))
        comm.send("after", 1)
        return
    assert comm.recv(0) == "after" and counter(comm, "taken_in", 0) == 1
    assert is_pattern(comm.broadcast_into(np.zeros(8 * MIB, "u1")), 8 * MIB, 1)


@ranks(2, paths=SHM, env=NO_BUDGET)
def test_a_scatter_between_two_ranks_is_no_swap_and_never_waits_for_its_reader(comm):
    for number in range(12):
        if comm.rank == 0:
            comm.scatter([None, pattern(LENT, number)])
            comm.send(number, 1)
        else:
            assert comm.recv(0) == number and is_pattern(comm.scatter(None), LENT, number)
        comm.barrier()
