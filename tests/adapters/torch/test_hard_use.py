"""Overlapping tensors, rebinding, and calls that break off between two of their steps."""

import gc
import sys
import threading
import weakref
from datetime import timedelta
from functools import partial

import pytest
from support.children import wait_until
from support.shortage import fail_once, no_threads

import tensorwire as tw

torch = pytest.importorskip("torch")
dist = torch.distributed


def overlap_in_coalesced_calls(place):
    group, ones = dist.group.WORLD, torch.ones
    x, y, wide = ones(4), ones(4), ones(8)
    group.allreduce_coalesced([x, y, x, wide[:5], wide[4:]]).wait()
    assert x.tolist() + y.tolist() + wide.tolist() == [2] * 16
    group.allgather_into_tensor_coalesced([wide, other := ones(8)], [3 * x, wide[4:]]).wait()
    assert wide.tolist() == [6] * 8 and other.tolist() == [2] * 8
    group.reduce_scatter_tensor_coalesced([wide[:4], y], [ones(8), wide]).wait()
    assert wide.tolist() == [2] * 4 + [6] * 4 and y.tolist() == [12] * 4
    group.allgather_coalesced([[x, ones(4)], [ones(4), x]], [y, ones(4) * place.rank]).wait()
    assert x.tolist() == [1] * 4

    wide.fill_(1)
    group.allreduce_coalesced([*wide.view(4, 2).T, wide[:0], wide[:0]]).wait()
    assert wide.tolist() == [2] * 8
    group.allreduce_coalesced([x.mul_(place.rank), x], dist.ReduceOp.MAX).wait()
    assert x.tolist() == [1] * 4
    group.reduce_scatter_tensor_coalesced([x, wide[:4]], [wide, wide.clone()]).wait()
    assert x.tolist() == wide[:4].tolist() == [4] * 4
    group.allgather_into_tensor_coalesced([wide, other := ones(8)], [x, x]).wait()
    assert wide.tolist() == other.tolist() == [4] * 8


def test_a_coalesced_call_reads_all_its_inputs_before_it_writes(run_dist):
    run_dist(2, overlap_in_coalesced_calls)


def test_what_goes_through_copies_is_written_though_nobody_waits(run_dist):
    def check(place):
        x, y = torch.ones(4), torch.ones(4)
        dist.group.WORLD.allreduce([x, torch.ones(4)])
        wait_until(lambda: x.tolist() == [4] * 4)
        for _ in range(100):
            dist.group.WORLD.allreduce_coalesced([y.fill_(1), y])
            dist.barrier()
            assert y.tolist() == [2] * 4

    run_dist(2, check)


def chain_before_the_peer_calls(place):
    x, sparse = torch.arange(4.0) + 4 * place.rank, torch.eye(2).to_sparse()
    if place.rank == 1:
        place.meet()
    works = [dist.all_reduce(x, async_op=True), dist.all_to_all_single(x, x, async_op=True)]
    works.append(dist.all_reduce(sparse, async_op=True))
    if place.rank == 0:
        place.meet()
    works.append(dist.all_reduce(sparse, async_op=True))
    assert all(work.wait() for work in works)
    assert torch.equal(sparse.to_dense(), 4 * torch.eye(2))
    return x.tolist()


def test_a_call_reads_what_the_one_before_it_wrote(run_dist):
    assert run_dist(2, chain_before_the_peer_calls) == [[4, 6, 4, 6], [8, 10, 8, 10]]


def break_off(place, is_ctrl_c, blocking, twice):
    kind = KeyboardInterrupt if is_ctrl_c else MemoryError
    group, options = dist.group.WORLD, dist.AllreduceCoalescedOptions()
    options.asyncOp, xs = not blocking, [torch.ones(4), torch.ones(4)]
    if place.rank == 1:
        with pytest.raises(tw.Error, match="all_reduce call that broke off"):
            group.allreduce_coalesced(xs, options).wait()
        assert xs[1].tolist() == [1] * 4
        return
    name = "_run" if blocking else "_start"
    step = getattr(group._comm, name)

    def fail(*_):
        raise kind

    def fail_once(*_):
        delattr(group._comm, name)
        raise kind

    def first(*args):
        setattr(group._comm, name, fail_once)
        result = step(*args)
        if twice:  # Telling the others fails as well.
            group._comm._run = fail
        return result

    setattr(group._comm, name, first)
    with pytest.raises(kind):
        group.allreduce_coalesced(xs, options)
    vars(group._comm).pop("_run", None)
    with pytest.raises(tw.Error, match="all_reduce call that broke off"):
        dist.all_reduce(torch.full([4], 100.0))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_call_that_breaks_off_is_not_continued_by_the_next(run_dist, blocking):
    run_dist(2, break_off, True, blocking, False)
    run_dist(2, break_off, False, blocking, not blocking)


def run_short_of_works(place):
    from tensorwire.torch import _group

    def no_memory(*_):
        raise MemoryError

    real = _group.Transfer
    for short in 0, 1:
        x, y = torch.zeros(1 << 20), torch.full([1 << 20], 1.0 - place.rank)
        if place.rank == short:
            _group.Transfer = no_memory
            with pytest.raises(MemoryError):
                dist.isend(x, 1) if place.rank == 0 else dist.irecv(x, 0)
            _group.Transfer = real
        place.meet()
        dist.send(y, 1) if place.rank == 0 else dist.recv(y, 0)
        assert y.all() and not x.any()


def test_a_transfer_that_finds_no_memory_for_its_work_has_no_effect(run_dist):
    run_dist(2, run_short_of_works, env={"TENSORWIRE_BUDGET": "0"})


def time_out_after_a_shortage(place, where):
    from tensorwire.torch import _futures, _work

    hasty = dist.new_group(timeout=timedelta(seconds=0.5))
    if place.rank == 0:
        if where == "waiting":
            fail_once(_futures._Watchdog, "_look")
        elif where == "expiring":
            fail_once(_work.Collective, "_expire")
        else:
            fail_once(_futures, "_pull")
        future = dist.all_reduce(torch.ones(1), group=hasty, async_op=True).get_future()
        wait_until(future.done)
        with pytest.raises(RuntimeError, match="TimeoutError"):
            future.wait()
    dist.barrier()


@pytest.mark.parametrize("where", ["waiting", "expiring", "completing"])
def test_a_future_times_out_though_our_threads_ran_short(run_dist, where):
    run_dist(2, time_out_after_a_shortage, where)


def drop_after_the_future(place):
    if place.rank == 1:
        place.meet()
    x = torch.ones(4)
    future, watched = dist.all_reduce(x, async_op=True).get_future(), weakref.ref(x)
    if place.rank == 0:
        place.meet()
    assert future.wait()[0].tolist() == [2] * 4
    del x, future
    dist.barrier()
    wait_until(lambda: (gc.collect(), watched())[1] is None)


def test_the_watch_on_a_futures_timeout_does_not_keep_its_tensor(run_dist):
    run_dist(2, drop_after_the_future)


def sum_without_a_thread(place):
    x = torch.ones(3).to_sparse()
    if place.rank == 0:
        with pytest.raises(RuntimeError, match="new thread"), no_threads():
            dist.all_reduce(x, async_op=True)
    place.meet()
    with pytest.raises(tw.Error, match="broke off"):
        for _ in range(2):  # Rank 0's second call must not be taken for its first.
            dist.all_reduce(x)


def test_a_sparse_sum_that_gets_no_thread_is_not_continued_by_the_next(run_dist):
    run_dist(2, sum_without_a_thread)


def rebind(place):
    model = torch.nn.Linear(512, 512).requires_grad_(False)
    weight, bias = (p.fill_(1) for p in model.parameters())
    if place.rank == 1:
        place.meet()
        dist.recv(weight.zero_(), 0)
        dist.group.WORLD.allreduce_coalesced([weight, bias]).wait()
        assert (weight == 2).all() and (bias == 2).all()
        return
    works = dist.isend(weight, 1), dist.group.WORLD.allreduce_coalesced([weight, bias])
    model.half()
    others = [torch.full((512, 512), 7.0) for _ in range(4)]
    place.meet()
    assert all(work.wait() for work in works)
    assert (weight == 1).all() and all((other == 7).all() for other in others)


def test_parameters_may_be_rebound_under_a_call(run_dist):
    run_dist(2, rebind)


def test_a_sparse_sum_keeps_denormals_on_every_rank(run_dist):
    def check(place):
        values = torch.tensor([1000, 2000], dtype=torch.int32).view(torch.float32)
        x = torch.sparse_coo_tensor([[0, 1]], values, (4,), check_invariants=True).coalesce()
        torch.set_flush_denormal(place.rank == 1)
        dist.all_reduce(x)
        assert (sys.float_info.min / 2 == 0) == (place.rank == 1)
        return x._values().view(torch.int32).tolist()

    assert run_dist(2, check) == [[2000, 4000]] * 2


def test_a_tensor_that_holds_its_work_is_collected_after_get_future(run_dist):
    def check(place):
        x = torch.ones(4)
        x.work = dist.all_reduce(x, async_op=True)
        future = x.work.get_future()
        assert x.work.get_future() is future and future.wait()[0].sum() == 8
        del future
        assert x.work.get_future().wait()[0].sum() == 8
        alive = weakref.ref(x)
        del x
        wait_until(lambda: gc.collect() >= 0 and alive() is None)

    run_dist(2, check)


def use_the_list_again(place):
    group, works, one = dist.group.WORLD, [], torch.ones(2)
    for x in one.clone(), one.to_sparse():
        other = x * 0  # Not during the call, in which gloo's thread replaces a sparse one's parts.
        if place.rank == 1:
            place.meet()
        work = group.allreduce(bucket := [x])
        bucket[0] = other
        if place.rank == 0:
            place.meet()
        work.get_future().wait().clear()
        work.wait()  # gloo completes a work only after its future
        works.append([each.to_dense().tolist() for each in (*work.result(), x, other)])
    return works


def test_a_call_does_not_keep_the_callers_list(as_on_gloo):
    assert as_on_gloo(2, use_the_list_again)[0] == [[[2, 2], [2, 2], [0, 0]]] * 2


def reduce_again_in_callbacks(place):
    groups = [dist.new_group(), dist.new_group()]
    started = [threading.Event(), threading.Event()]

    def again(number, _):
        started[number].set()
        assert started[1 - number].wait(30), "the other group's callback is held up"
        for _ in range(3):
            dist.all_reduce(
                x := torch.ones(1), group=groups[number], async_op=True
            ).get_future().wait()
        return x.item()

    if place.rank == 1:
        place.meet()
    futures = [dist.barrier(group, async_op=True).get_future() for group in groups]
    if place.rank == 1:
        return [dist.all_reduce(torch.ones(1), group=group) for group in groups for _ in range(3)]
    futures = [future.then(partial(again, number)) for number, future in enumerate(futures)]
    place.meet()
    return [future.wait() for future in futures]


def test_a_callback_that_blocks_holds_up_no_other_group(as_on_gloo):
    assert as_on_gloo(2, reduce_again_in_callbacks)[0] == [2, 2]


def start_in_a_callback(place):
    x = torch.ones(1)
    if place.rank == 1:
        place.meet()
        dist.barrier()
        place.meet()
        return dist.all_reduce(x)
    first = dist.barrier(async_op=True).get_future()
    second = first.then(lambda _: [dist.all_reduce(x, async_op=True).get_future()])
    place.meet()
    [started] = second.wait()
    place.meet()
    return started.wait()[0].item()


def test_a_callback_may_start_a_collective_and_leave_it(as_on_gloo):
    assert as_on_gloo(2, start_in_a_callback)[0] == 2
