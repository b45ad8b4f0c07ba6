"""A group's staged collectives give what the same calls give on the CPU, waited for or not."""

import numpy as np
import pytest
from core.staging.test_torch import join
from support.children import wait_until
from support.simulator import gpu as simulator
from support.staging import FEW, TWO_PATHS, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw
from tensorwire.lowlevel import prepare, start_collective

VIEWS = [
    lambda a: a[:24],
    lambda a: a[12:36],
    lambda a: a[24:],
    lambda a: a[::2],
    lambda a: a[1::2],
    lambda a: a.reshape(6, 8)[:, :4],
]


def start_some(comm, arrays, view, seed):
    """The same chain of collectives on overlapping views, whatever the arrays' kind."""
    choose, requests = np.random.default_rng(seed), []
    for _ in range(14):
        a, b = (arrays[index] for index in choose.permutation(2))
        x, root = view(a, VIEWS[choose.integers(len(VIEWS))]), int(choose.integers(2))
        halves = [view(b, VIEWS[0]), view(b, VIEWS[2])]
        call = [
            prepare.all_reduce(comm, x, "sum"),
            prepare.reduce(comm, x, root, "sum"),
            prepare.broadcast_into(comm, x, root),
            prepare.all_gather_into(comm, halves, x),
            prepare.gather_into(comm, halves, x, root),
            prepare.scatter_into(comm, x, halves, root),
            prepare.reduce_scatter_into(comm, x, halves, "sum"),
        ][choose.integers(7)]
        requests.append(start_collective(comm, call))
    return requests


@pytest.mark.slow
@both_libraries
@gpu_ranks(2, paths=TWO_PATHS, torch=True)
def test_chains_of_collectives_on_overlapping_views(comm, library):
    gpu = simulate(library)
    for seed in range(3):
        on_cpu = [numbers(48, comm.rank), numbers(48, 2 + comm.rank)]
        on_gpu = [gpu.holding(one.copy()) for one in on_cpu]
        tw.wait_all(start_some(comm, on_cpu, lambda a, change: change(a), seed))
        requests = start_some(comm, on_gpu, gpu.view, seed)
        requests[-1].wait()
        assert all(request.done() for request in requests)
        assert all(map(gpu.holds, on_gpu, on_cpu))


@gpu_ranks(2)
def test_the_public_calls_chain_too(comm):
    gpu, values = simulate(), numbers(FEW)
    x = gpu.holding(values * comm.rank)
    backwards = gpu.view(x, lambda a: a[::-1])
    comm.ibroadcast_into(x, 1), comm.iall_reduce(x), comm.iall_reduce(backwards)
    assert gpu.holds(comm.all_gather(x)[0], 4 * values)


@gpu_ranks(2)
def test_nothing_waits_for_another_group_or_for_a_receive(comm):
    gpu, values, other = simulate(), numbers(FEW), 1 - comm.rank
    x, groups = gpu.holding(values), [comm.group([0, 1], name) for name in "ab"]
    receive = comm.irecv_into(x, other)
    assert gpu.holds(comm.all_gather(x)[other], values)
    comm.send(values, other)
    receive.wait()
    first = groups[comm.rank].iall_reduce(x, "max")
    groups[other].all_reduce(x, "max")
    assert gpu.holds(first.wait(), values)


@gpu_ranks(2)
def test_an_upload_that_fails_fails_the_collectives_behind_it(comm):
    values = numbers(FEW)
    if comm.rank == 1:
        comm.side.hear(0)
        comm.broadcast_into(values, 1)
        with pytest.raises(tw.Error, match="rank 0"):
            comm.all_reduce(values)
        return

    class Once(list):
        def __getitem__(self, index):
            return self.pop()

    gpu = simulate()
    x, simulator.faults = gpu.holding(-values), Once([RuntimeError("a bad copy")])
    requests = comm.ibroadcast_into(x, 1), comm.iall_reduce(x)
    comm.side.tell(1)
    for request, text in zip(requests, ["a bad copy", "an earlier collective"], strict=True):
        with pytest.raises(tw.Error, match=text):
            request.wait()


@gpu_ranks(2, torch=True, joins=False)
def test_the_backend_chains_and_covers_a_coalesced_call(side):
    import torch

    gpu, values = simulate("torch"), numbers(FEW)
    dist, x = join(side), gpu.holding(values)
    works = [dist.all_reduce(x, async_op=True) for _ in range(2)]
    assert all(work.wait() for work in works) and gpu.holds(x, 4 * values)
    dist.all_gather([x, x], gpu.holding(values + side.rank))
    assert gpu.holds(x, values + 1)
    dist.all_gather([x, x], gpu.holding(2 * values))
    blocking = dist.AllreduceCoalescedOptions()
    blocking.asyncOp = False  # Torch's futures need a real GPU.
    dist.group.WORLD.allreduce_coalesced([x, x[1:]], blocking)
    assert gpu.holds(x, 4 * values)

    # The first tensor's upload is held up, and the last one's collective is over.
    (own,) = (one for one in simulator.Stream.by_handle.values() if one.handle > 0)
    if side.rank == 0:
        put, releases = own.put, []

        def hold_the_upload(work):
            own.put = put
            releases.append(own.hold())
            put(work)

        own.put = lambda work: (put(work), setattr(own, "put", hold_the_upload))
    last = torch.ones(1)
    work = dist.group.WORLD.allreduce_coalesced([x, last])
    if side.rank == 0:
        work._tensors = [last]  # Torch's futures need a real GPU for the other.
        future = work.get_future()
        wait_until(lambda: releases and work._requests[-1].done())
        assert not work.is_completed() and not future.done()
        with pytest.raises(tw.TimeoutError):
            work.wait(0.02)
        releases[0]()
        future.wait()
    assert work.wait() and same(gpu.peek(x), 8 * values) and last == 2
    dist.destroy_process_group()
