"""Inputs and outputs that share memory give what separate copies would, or raise."""

import numpy as np
import pytest
from support.ranks import MIB, NO_BUDGET, ranks

from tensorwire.lowlevel import Split

SIZE = 3
both_counts = pytest.mark.parametrize("count", [6, 150_000])


def memory(rank, count):
    return np.arange(4 * SIZE * count, dtype="i4") * 8 + rank


def layouts(count):
    """Ways to find a part for each rank in some memory. They all overlap each other."""
    whole = SIZE * count
    return [
        lambda m: Split(m[:whole]),
        lambda m: Split(m[1 : whole + 1]),
        lambda m: Split(m[: 2 * whole : 2]),
        lambda m: np.split(m[:whole], SIZE),
        lambda m: np.split(m[:whole], SIZE)[::-1],
        lambda m: list(m[:whole].reshape(count, SIZE).T),
    ]


def singles(count):
    starts = [0, 1, count, count + 1, 2 * count - 1, 2 * count]
    shifted = [lambda m, start=start: m[start : start + count] for start in starts]
    return [*shifted, lambda m: m[:count][::-1], lambda m: m[: 2 * count : 2]]


def listed(parts):
    return np.split(parts.array, SIZE) if isinstance(parts, Split) else parts


@pytest.mark.slow
@both_counts
@ranks(SIZE)
def test_an_input_may_overlap_an_output(comm, count):
    rank, given = comm.rank, [memory(peer, count) for peer in range(SIZE)]

    def check(call, output, source, expected, *arguments):
        mine, model = given[rank].copy(), given[rank].copy()
        call(output(mine), source(mine), *arguments)
        if isinstance(expected, list):
            for part, values in zip(listed(output(model)), expected, strict=True):
                part[:] = values
        elif expected is not None:
            output(model)[:] = expected
        assert np.array_equal(mine, model)

    for parts in layouts(count):
        for_me = [listed(parts(theirs))[rank] for theirs in given]
        for output in layouts(count):
            check(comm.all_to_all_into, output, parts, for_me)
        for single in singles(count):
            from_all = [single(theirs) for theirs in given]
            check(comm.all_gather_into, parts, single, from_all)
            check(comm.gather_into, parts, single, from_all if rank == 1 else None, 1)
            check(comm.scatter_into, single, parts, for_me[1], 1)
            check(comm.reduce_scatter_into, single, parts, sum(for_me), "sum")


@ranks(2)
def test_an_input_is_read_after_earlier_collectives_have_written_it(comm):
    x = np.array([1, 2]) * 10**comm.rank
    if comm.rank == 1:
        comm.side.hear(0)
    comm.iall_reduce(x)
    request = comm.iall_to_all_into(Split(x), Split(x))
    if comm.rank == 0:
        comm.side.tell(1)
    request.wait()
    assert x.tolist() == [11 * (comm.rank + 1)] * 2


@ranks(SIZE)
def test_outputs_that_overlap_each_other_are_refused_before_anything_moves(comm):
    m, x = np.zeros(40), np.ones(4)
    for out in [m[:4]] * 3, [m[:4], m[20:24], m[3:7]], [m[:12:3], m[30:34], m[1:9:2]]:
        for name, *arguments in (
            ("all_gather_into", x),
            ("gather_into", x, comm.rank),
            ("all_to_all_into", [x] * SIZE),
        ):
            for method in name, f"i{name}":
                with pytest.raises(ValueError, match=r"outputs of \w+_into.* overlap"):
                    getattr(comm, method)(out, *arguments)
    assert not m.any()
    disjoint = [m[:12:3], m[1:23:7], m[:0]]
    comm.all_gather_into(disjoint, x[: 4 * (comm.rank < 2)])
    assert np.flatnonzero(m).tolist() == [0, 1, 3, 6, 8, 9, 15, 22]


@ranks(SIZE)
def test_tied_weights_are_broadcast(comm):
    weight = np.full(100_000, comm.rank)
    comm.broadcast_into({"in": weight, "out": weight, "view": weight[5:]}, 1)
    assert (weight == 1).all()


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@ranks(2, paths=["shm"], env=NO_BUDGET)
def test_a_ranks_own_part_in_place_is_not_copied(comm):
    whole = np.ones((2, 32 * MIB), "u1")
    own, before = whole[comm.rank], peak_bytes()
    for parts in Split(whole), list(whole):
        comm.reduce_scatter_into(own, parts, "sum")
        comm.barrier()
        comm.all_gather_into(parts, own)
    assert peak_bytes() - before < own.nbytes and (whole == 4).all()
