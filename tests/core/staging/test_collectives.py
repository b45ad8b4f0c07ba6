"""Collectives on arrays that are on a GPU."""

import numpy as np
import pytest
from support.ranks import BRIEF
from support.simulator import gpu as simulator
from support.staging import FEW, MANY, TWO_PATHS, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw


@pytest.mark.slow
@both_libraries
@gpu_ranks(3, paths=TWO_PATHS, torch=True)
def test_every_collective(comm, library):
    gpu, rank = simulate(library), comm.rank
    stream = gpu.stream()
    for count, given in (FEW, None), (40_001, stream):
        terms = [numbers(count, seed) for seed in range(3)]
        total, options = sum(terms), {"stream": given}

        def mine(terms=terms, given=given):
            return gpu.holding(terms[rank], given)

        def all_hold(arrays, values):
            return all(gpu.holds(*pair) for pair in zip(arrays, values, strict=True))

        assert gpu.holds(comm.all_reduce(mine(), **options), total)
        assert gpu.holds(comm.reduce(mine(), 1, **options), total if rank == 1 else terms[rank])
        assert gpu.holds(comm.scan(mine(), **options), sum(terms[: rank + 1]))
        part = comm.ireduce_scatter(mine(), **options).wait()
        assert gpu.holds(part, np.array_split(total, 3)[rank])
        assert gpu.holds(comm.broadcast_into(mine(), 2, **options), terms[2])
        tree = comm.broadcast_into({"gpu": mine(), "host": terms[rank].copy()}, 1, **options)
        assert gpu.holds(tree["gpu"], terms[1]) and same(tree["host"], terms[1])
        assert gpu.holds(comm.broadcast({"x": mine()}, 1, **options)["x"], terms[1])
        assert all_hold(comm.iall_gather(mine(), **options).wait(), terms)
        assert all_hold(comm.gather(mine(), 0, **options) or [], terms if rank == 0 else [])
        assert gpu.holds(comm.scatter([mine() for _ in terms], 2, **options), terms[2])
        assert all_hold(comm.all_to_all([mine() for _ in terms], **options), terms)


@gpu_ranks(2)
def test_a_late_stream_keeps_its_collective_in_order(comm):
    """Rank 1 has no GPU."""
    values = numbers(MANY)
    if comm.rank == 1:
        assert same(comm.all_reduce(values.copy()), 2 * values)
        assert comm.all_gather(1) == [0, 1]
        return
    gpu = simulate()
    release = gpu.inner().hold()
    x = gpu.holding(values)
    first, second = comm.iall_reduce(x), comm.iall_gather(0)
    with pytest.raises(tw.TimeoutError):
        tw.wait_any([first, second], BRIEF)
    release()
    assert second.wait() == [0, 1] and gpu.holds(first.wait(), 2 * values)


@pytest.mark.parametrize("fault", ["late", "broken"])
@gpu_ranks(2)
def test_a_member_whose_gpu_fails_hangs_nobody(comm, fault):
    if comm.rank == 1:
        with pytest.raises(tw.Error, match="rank 0"):
            comm.all_reduce(numbers(MANY))
        return
    gpu = simulate()
    if fault == "late":
        gpu.inner().hold()
        with pytest.raises(tw.TimeoutError):
            comm.all_reduce(gpu.holding(numbers(MANY)), timeout=BRIEF)
    else:
        simulator.faults.append(RuntimeError("an illegal memory access"))
        with pytest.raises(tw.Error, match="illegal memory access"):
            comm.all_reduce(gpu.holding(numbers(MANY)))


@both_libraries
@gpu_ranks(2, torch=True)
def test_a_tree_may_have_arrays_on_the_gpu_and_on_the_host(comm, library):
    gpu, few, many = simulate(library), numbers(FEW), numbers(40_001)
    for _ in range(2):
        tied, host, counts = gpu.holding(many), few.copy(), gpu.holding(few.astype("i4"))
        either = gpu.holding(few) if comm.rank else few.copy()
        items = [("a", tied), ("b", tied), ("host", host), ("counts", counts), ("either", either)]
        tree = dict(items[:: 1 - 2 * comm.rank], loss=np.float32(0.5))
        # The second reads what the first has uploaded.
        gpu.inner().synchronize()
        first, second = comm.iall_reduce(tree), comm.iall_reduce(tree, stream=gpu.stream())
        assert second.wait()["loss"] == 1.0 and first.wait()["b"] is tied
        assert gpu.holds(tied, 4 * many) and gpu.holds(counts, 4 * few.astype("i4"))
        assert same(host, 4 * few) and (gpu.holds if comm.rank else same)(either, 4 * few)
    with pytest.raises(ValueError, match=r"x\[1\]: it overlaps x\[0\]"):
        comm.all_reduce([tied, gpu.view(tied, lambda x: x[1:])])
