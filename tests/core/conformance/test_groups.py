"""`comm.group`, and several communicators in one process."""

import gc
import random

import pytest
from support.children import wait_until
from support.ranks import BRIEF, LARGE, NO_BUDGET, SMALL, in_thread, is_pattern, pattern, ranks

import tensorwire as tw


@ranks(3)
def test_a_group_is_numbered_in_list_order_and_needs_only_its_members(comm):
    if comm.rank == 1:
        return
    group = comm.group([2, 0])
    assert (group.rank, group.size) == ({2: 0, 0: 1}[comm.rank], 2)
    peer = 1 - group.rank
    assert group.transport(group.rank) == "self"
    assert group.transport(peer) == comm.transport(2 - comm.rank)
    group.send(comm.rank, peer, 4)
    value, status = group.recv_from(tag=tw.ANY)
    assert (value, status.source, status.tag) == (2 - comm.rank, peer, 4)
    nested = group.group([1, 0])
    assert nested.rank == comm.rank // 2
    assert nested.sendrecv(comm.rank, 1 - nested.rank, tw.ANY) == 2 - comm.rank
    group.barrier()


@ranks(2)
def test_making_a_group_needs_no_peer_and_early_messages_wait_for_it(comm):
    comm.side.meet()
    if comm.rank == 0:
        with comm.side.stopped(1):
            group = comm.group([0, 1])
        for nbytes in (SMALL, LARGE):
            group.send(pattern(nbytes), 1)
        comm.send(None, 1)
    else:
        comm.recv(0)
        group = comm.group([0, 1])
        assert is_pattern(group.recv(), SMALL) and is_pattern(group.recv(), LARGE)


@ranks(2)
def test_groups_have_their_own_tags_and_pair_up_by_name_and_count(comm):
    makers = {
        "a": lambda: [comm.group([0, 1], "a") for _ in range(3)],
        "b": lambda: [comm.group([0, 1], name="b")],
        "plain": lambda: [comm.group(range(2)), comm.group((0, 1))],
        "reversed": lambda: [comm.group([1, 0])],
        "nested": lambda: [comm.group([0, 1], "outer").group([0, 1], "a")],
        "world": lambda: [comm],
    }
    names = sorted(makers, reverse=comm.rank == 1)
    made = {(name, nth): one for name in names for nth, one in enumerate(makers[name]())}
    for key, one in made.items():
        one.send(key, 1 - one.rank)
    for key, one in made.items():
        assert one.recv(tw.ANY, tw.ANY) == key and one.probe(tw.ANY, tw.ANY) is None
    comm.side.meet()


@ranks(2, env=NO_BUDGET)
def test_closing_a_group_delivers_its_sends_and_leaves_the_rest_open(comm):
    sibling, peer = comm.group([0, 1]), 1 - comm.rank
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            pending = group.irecv()
            group.isend(pattern(LARGE), 1)
        else:
            wait_until(lambda: group.lost)
            assert is_pattern(group.recv(0), LARGE)
            for call in (group.recv, lambda: group.send(1, 0), group.barrier):
                with pytest.raises(tw.PeerLostError):
                    call()
    if comm.rank == 0:
        with pytest.raises(tw.ClosedError):
            pending.wait()
    assert group.closed and not comm.closed and not comm.lost and not sibling.lost
    for one in (comm, sibling, comm.group([0, 1])):
        assert one.sendrecv(comm.rank, peer, peer) == peer


@ranks(2)
def test_a_dropped_group_still_delivers_and_frees_what_came_for_it(comm):
    for _ in range(50):
        if comm.rank == 0:
            comm.group([0, 1]).isend(pattern(LARGE // 8), 1)
            comm.group([0, 1]).send("small", 1)
        else:
            assert is_pattern(comm.group([0, 1]).recv(0), LARGE // 8)
            assert comm.group([0, 1]).recv(0) == "small"
    group = comm.group([0, 1])
    group.send(pattern(LARGE), 1 - comm.rank)
    comm.barrier()
    del group
    gc.collect()
    wait_until(lambda: comm._unmatched()[1] == 0 and comm._traffic()[1] == 0)


@ranks(3, killed=[0])
def test_a_group_names_a_lost_rank_by_its_own_numbers(comm):
    group = comm.group([1, 2, 0])
    comm.side.meet()
    if comm.rank == 0:
        comm.side.hear(1)  # Returning would drop the group, which closes it.
    if comm.rank == 1:
        comm.side.kill(0)
    with pytest.raises(tw.PeerLostError) as caught:
        group.recv(2)
    assert caught.value.rank == 2 and group.lost == {2} and comm.lost == {0}
    survivors = comm.group([1, 2])
    assert not survivors.lost
    with pytest.raises(tw.TimeoutError):
        survivors.recv(timeout=BRIEF)
    survivors.barrier()


@ranks(3)
def test_any_in_a_group_counts_only_its_members(comm):
    if comm.rank == 1:
        comm.close()
    elif comm.rank == 0:
        with pytest.raises(tw.PeerLostError):
            comm.group([0, 1]).recv()


@ranks(2)
def test_communicators_of_one_process_and_its_threads_are_separate(comm):
    peer = 1 - comm.rank

    def use(name):
        with comm.side.join(name) as own:
            assert own.sendrecv((name, pattern(LARGE)), peer, tw.ANY)[0] == name

    for thread in [in_thread(use, name) for name in "abc"]:
        thread.result()
    assert comm.probe(tw.ANY, tw.ANY) is None and not comm.lost
    comm.side.meet()


@ranks(2)
def test_collectives_that_wait_in_many_groups_finish_in_any_order(comm):
    groups = [comm.group([0, 1]) for _ in range(300)]
    order = [*range(len(groups))]
    random.Random(comm.rank).shuffle(order)
    if comm.rank == 1:
        comm.recv(0)
        for n in order:
            assert groups[n].all_gather(-n) == [n, -n]
    else:
        requests = {n: groups[n].iall_gather(n) for n in order}
        comm.send("all are waiting", 1)
        assert all(request.wait() == [n, -n] for n, request in requests.items())
