"""Values, arguments, the non-blocking forms, and the bound on memory."""

import asyncio
import collections
import re
import time
from pathlib import Path

import numpy as np
import pytest

import tensorwire as tw
from tensorwire import lowlevel


def tree(rank):
    return {"rank": rank, "name": "r" * rank, "more": [None, (1.5, b"x" * 50_000 * rank)]}


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_any_values_travel_from_and_to_every_root(run_comm, size):
    def check(comm):
        everyone = [tree(rank) for rank in range(size)]
        for root in range(size):
            at_root = comm.rank == root
            assert comm.broadcast(tree(root) if at_root else object(), root) == tree(root)
            assert comm.gather(tree(comm.rank), root) == (everyone if at_root else None)
            assert comm.scatter(everyone if at_root else None, root) == tree(comm.rank)
        assert comm.all_gather(tree(comm.rank)) == everyone
        arrived = comm.all_to_all([(comm.rank, peer) for peer in range(size)])
        assert arrived == [(peer, comm.rank) for peer in range(size)]

    run_comm(size, check)


def test_a_ranks_own_entry_is_a_copy(run_comm):
    def check(comm):
        x = np.zeros(3)
        own = [comm.gather(x)[0], comm.all_gather(x)[0], comm.scatter([x]), comm.all_to_all([x])[0]]
        assert not any(np.shares_memory(x, copy) for copy in [*own, comm.reduce_scatter(x)])

    run_comm(1, check)


def test_broadcast_into_fills_a_tree_by_key(run_comm):
    def check(comm):
        keys = ["w", "b"] if comm.rank % 2 else ["b", "w"]
        state = collections.OrderedDict(
            (k, np.full(ord(k) * 100, comm.rank + ord(k))) for k in keys
        )
        assert comm.broadcast_into(state, 3) is state
        assert all((value == 3 + ord(key)).all() for key, value in state.items())

    run_comm(5, check)


def test_what_is_only_read_may_be_read_only(run_comm):
    def check(comm):
        x = np.full((), comm.rank + 1.0)
        x.flags.writeable = comm.rank == 1
        assert comm.reduce(x, root=1) == (3 if comm.rank == 1 else 1)
        assert comm.broadcast_into(x, root=0) == 1

    run_comm(2, check)


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_nobody_leaves_a_barrier_before_the_last_arrives(run_comm, size):
    def check(comm):
        for last in range(size):
            request = None if comm.rank == last else comm.ibarrier()
            if request:
                with pytest.raises(tw.TimeoutError):
                    request.wait(timeout=0.02)
            comm.meet()
            assert (request or comm.ibarrier()).wait() is None

    run_comm(size, check)


BAD_CALLS = [
    (lambda c: c.all_reduce(np.ones(2), "avg"), ValueError, "one of sum, .* not 'avg'"),
    (lambda c: c.all_reduce(np.ones(2), ""), ValueError, "one of sum"),
    (lambda c: c.all_reduce(np.ones(2), max), TypeError, "op must be a string"),
    (lambda c: c.all_reduce(np.ones(2, "i4"), "mean"), ValueError, "'mean' .* int32"),
    (lambda c: c.iall_reduce(np.ones(2, "f4"), "xor"), ValueError, "'xor' .* float32"),
    (lambda c: c.scan(np.ones(2, "c8"), "min", True), ValueError, "'min' .* complex64"),
    (lambda c: c.all_reduce(np.array(["a"])), ValueError, "not defined for dtype"),
    (lambda c: c.all_reduce(np.ones(2, ">f4")), ValueError, "not defined for dtype"),
    (lambda c: c.reduce([1, 2]), TypeError, "list"),
    (lambda c: c.all_reduce(np.frombuffer(b"12345678")), ValueError, "read-only"),
    (lambda c: c.all_reduce(np.ones(2), timeout=-1), ValueError, "timeout"),
    (lambda c: c.broadcast(1, root=2), ValueError, "root .* 0 to 1, not 2"),
    (lambda c: c.reduce(np.ones(2), root=-1), ValueError, "root"),
    (lambda c: c.gather(1, root=0.0), TypeError, "root must be an integer"),
    (lambda c: c.all_gather({"a": object()}), TypeError, r"\['a'\]"),
    (lambda c: c.scatter([1], root=c.rank), ValueError, "each of 2 ranks, got 1"),
    (lambda c: c.scatter(None, root=c.rank), TypeError, "a list"),
    (lambda c: c.all_to_all({0: 1, 1: 2}), TypeError, "not dict"),
    (lambda c: c.reduce_scatter(np.ones(())), ValueError, "0-d"),
]


def test_bad_arguments_raise_at_once_and_change_nothing(run_comm):
    def check(comm):
        for call, kind, text in BAD_CALLS * comm.rank:
            with pytest.raises(kind, match=text):
                call(comm)
        assert comm.all_gather(comm.rank) == [0, 1]

    run_comm(2, check)


def test_collectives_never_match_messages(run_comm):
    def check(comm):
        anything = comm.irecv(tw.ANY, tw.ANY)
        assert comm.all_gather(comm.rank) == [0, 1, 2]
        assert comm.all_reduce(np.ones(100_000))[0] == 3
        assert not anything.done() and comm.probe(tw.ANY, tw.ANY) is None
        comm.barrier()
        comm.send("a message", (comm.rank + 1) % 3)
        comm.barrier()
        assert anything.wait() == "a message"

    run_comm(3, check)


def test_requests_advance_while_no_rank_calls_the_library(run_comm):
    def check(comm):
        x = np.ones(2_000_000, "f4")
        comm.iall_reduce(x)  # the handle is dropped
        deadline = time.monotonic() + 60
        while not (x == 3).all():
            assert time.monotonic() < deadline

    run_comm(3, check)


def test_many_requests_run_in_order_and_are_awaited_in_any(run_comm):
    def check(comm):
        x = np.ones(50_000)
        doublings = [comm.iall_reduce(x) for _ in range(20)]
        gathers = [comm.iall_gather((comm.rank, n)) for n in range(200)]
        assert comm.broadcast("last" if comm.rank == 0 else None) == "last"
        assert tw.wait_all(gathers[::-1]) == [[(0, n), (1, n)] for n in reversed(range(200))]
        assert all(request.wait() is x for request in doublings) and (x == 2**20).all()

    run_comm(2, check)


def test_requests_can_be_awaited(run_comm):
    async def main(comm):
        return await asyncio.gather(comm.iall_gather(comm.rank), comm.ibroadcast(comm.rank, 1))

    assert run_comm(2, lambda comm: asyncio.run(main(comm))) == [[[0, 1], 1]] * 2


def test_overlapping_groups_run_at_the_same_time(run_comm):
    def check(comm):
        pairs = [pair for pair in ([0, 1], [1, 2], [2, 0]) if comm.rank in pair]
        groups = [comm.group(pair) for pair in pairs]
        sums = tw.wait_all([g.iall_reduce(np.full(300_000, comm.rank)) for g in groups])
        assert all((total == sum(pair)).all() for total, pair in zip(sums, pairs, strict=True))

    run_comm(3, check)


@pytest.mark.parametrize("late", [0, 1, 2])
def test_extra_memory_does_not_grow_with_the_array(run_comm, late):
    """A late rank blocks the others, and a blocked rank takes in whatever it is offered."""

    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    def check(comm):
        both = np.ones((8 << 20, 2), "f4")
        x = both[:, 0] if late == 1 else both
        uneven = lowlevel.Split(x, [0, x.size // 2, x.size // 2])
        part = np.ones(uneven.counts[comm.rank], "f4")
        before = peak_mib()
        for collective in (
            lambda: comm.all_reduce(x),
            lambda: comm.reduce(x, 1),
            lambda: comm.scan(x, exclusive=True),
            lambda: comm.broadcast_into(x, 0),
            lambda: comm.reduce_scatter_into(part, uneven, "sum"),
        ):
            comm.meet()
            time.sleep(0.1 * (comm.rank == late))
            collective()
        return peak_mib() - before

    # Up to 9 MiB of this is the two links' rings and cells. Timing decides how many are touched.
    assert max(run_comm(3, check)) < 16


def test_a_remembered_plan_serves_only_the_same_kind_of_call(run_comm):
    def check(comm):
        backwards = comm.group([2, 1, 0])
        pair = comm.group([0, 1] if comm.rank < 2 else [2])
        for members in (comm, backwards, pair, comm):
            terms = np.arange(1, members.size + 1)
            for count in (5, 66, 5, 20_000):
                for dtype in ("f4", "i4"):
                    for op in ("sum", "max", "sum"):
                        x = members.all_reduce(np.full(count, members.rank + 1, dtype), op)
                        assert (x == getattr(terms, op)()).all()
        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(x, "sum")

    run_comm(3, check)
