"""Collectives through `torch.distributed`, beyond what torch's own tests offer a plug-in."""

import time
from datetime import timedelta

import pytest
from support.children import wait_until

import tensorwire as tw

torch = pytest.importorskip("torch")
dist = torch.distributed


def every_collective(place, count, async_op):
    rank, size, outputs = place.rank, place.size, {}

    def data(*shape):
        return (torch.arange(torch.Size(shape).numel()).reshape(shape) % 5 + rank).float()

    def blanks():
        return [torch.zeros(count) for _ in range(size)]

    def call(name, out, *args, **kwargs):
        work = getattr(dist, name)(*args, **kwargs, async_op=async_op)
        assert not async_op or work.wait() is not False
        outputs[name, len(outputs)] = out

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "AVG"):
        call("all_reduce", x := data(count) * 3, x, getattr(dist.ReduceOp, op))
    for op in ("BAND", "BOR", "BXOR"):
        call("all_reduce", x := data(count).int(), x, getattr(dist.ReduceOp, op))
    call("all_reduce", x := data(count) * 1j, x)
    call("all_reduce_coalesced", xs := [data(count), data(2, 3)], xs)
    call("broadcast", x := data(count).bfloat16(), x, 2)
    x = data(count)
    call("reduce", x if rank == 1 else None, x, 1)
    call("all_gather", out := blanks(), out, data(count))
    call("all_gather_single", out := torch.zeros(size * count), out, data(count))
    call("all_gather_coalesced", out := [[x] for x in blanks()], out, [data(count)])
    call("gather", out := blanks() if rank == 1 else None, data(count), out, 1)
    parts = list(data(size, count))
    call("scatter", out := torch.zeros(count), out, parts if rank == 2 else None, 2)
    call("reduce_scatter", out := torch.zeros(count), out, parts)
    call("reduce_scatter_single", out := torch.zeros(count), out, data(size * count))
    call("all_to_all_single", out := torch.zeros(size, count), out, data(size, count))
    out, splits = torch.zeros(rank * size, count), list(range(size))
    call("all_to_all_single", out, out, data(sum(splits), count), [rank] * size, splits)
    call("barrier", None)
    dist.all_gather_object(objects := [None] * size, {"rank": [rank] * rank})
    return outputs, objects


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("count", [5, 70_001])
def test_results_equal_gloos(run_dist, count, async_op):
    ours = run_dist(3, every_collective, count, async_op)
    gloos = run_dist(3, every_collective, count, async_op, backend="gloo")
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


def test_uneven_strided_and_aliased_tensors(run_dist):
    def check(place):
        rank, ranks = place.rank, range(place.size)
        dist.all_gather(out := [torch.zeros(r) for r in ranks], torch.full((rank,), float(rank)))
        assert [x.tolist() for x in out] == [[r] * r for r in ranks]
        dist.reduce_scatter(out := torch.zeros(rank), [torch.ones(r) for r in ranks])
        assert out.tolist() == [3] * rank
        grid = torch.zeros(2, 3)
        dist.all_to_all(list(grid.t()), [torch.full((2,), 10.0 * rank + r) for r in ranks])
        assert grid.tolist() == [[10 * r + rank for r in ranks]] * 2
        dist.all_reduce(grid[:, 1])
        assert grid[0].tolist() == [rank, 33, 20 + rank]

        whole = torch.full((3, 50_000), float(rank))
        dist.all_gather_single(whole, whole[rank : rank + 1])
        assert all((whole[r] == r).all() for r in ranks)
        dist.all_to_all_single(whole, whole)
        assert (whole == rank).all()
        dist.reduce_scatter_single(whole[0], whole)
        assert (whole[0] == 3).all()

    run_dist(3, check)


def test_the_groups_own_short_forms(run_dist):
    def check(place):
        group, x = dist.group.WORLD, torch.tensor([place.rank + 1.0])
        group.allreduce(x).wait()
        group.allreduce([x], dist.ReduceOp.PRODUCT).wait()
        group.reduce(x, 1, dist.ReduceOp.SUM, timedelta(seconds=100)).wait()
        group.broadcast(x, root=1).wait()
        group.allgather(out := [torch.zeros(1), torch.zeros(1)], x).wait()
        group.barrier().wait()
        assert torch.cat(out).tolist() == [18, 18]

    run_dist(2, check)


def test_the_coalescing_manager(run_dist):
    def check(place):
        xs = [torch.ones(count) for count in (1, 100_000, 2)]
        with dist._coalescing_manager(async_ops=True) as coalesced:
            for x in xs:
                dist.all_reduce(x)
        coalesced.wait()
        assert all((x == 2).all() for x in xs)

    run_dist(2, check)


@pytest.mark.parametrize("async_op", [False, True])
def test_sparse_tensors_are_summed(run_dist, async_op):
    def check(place):
        x = torch.eye(4)[: place.rank + 1].sum(0).outer(torch.ones(2)).to_sparse(1)
        if work := dist.all_reduce(x, async_op=async_op):
            assert work.get_future().wait()[0] is x
        assert x.is_coalesced() and x.to_dense()[:, 1].tolist() == [3, 2, 1, 0]

    run_dist(3, check)


def test_async_op_returns_at_once_and_finishes_in_the_background(run_dist):
    def check(place):
        x = torch.ones(1 << 21)
        if place.rank == 0:
            work = dist.all_reduce(x, async_op=True)
            assert not work.is_completed()
        place.meet()
        if place.rank == 1:
            work = dist.all_reduce(x, async_op=True)
        while not (x == 2).all():
            time.sleep(0.001)
        assert work.wait() and work.is_completed() and work.result()[0] is x

    run_dist(2, check)


def test_destroy_lets_a_started_collective_finish(run_dist):
    def check(place):
        x = torch.ones(1 << 20)
        if place.rank == 0:
            dist.all_reduce(x, async_op=True)
        place.meet()
        if place.rank == 1:
            dist.all_reduce(x)
        dist.destroy_process_group()
        assert (x == 2).all()

    run_dist(2, check)


def test_a_future_carries_an_error(run_dist):
    def check(place):
        work = dist.all_reduce(torch.ones(place.rank + 1), async_op=True)
        with pytest.raises(RuntimeError, match=r"float32\[2\]"):
            work.get_future().wait()
        assert isinstance(work.exception(), tw.MismatchError) and not work.is_success()

    run_dist(2, check)


def test_a_future_ends_at_the_groups_timeout(run_dist):
    def check(place):
        hasty = dist.new_group(timeout=timedelta(seconds=0.1))
        if place.rank == 0:
            with pytest.raises(RuntimeError, match="TimeoutError"):
                dist.all_reduce(torch.ones(1), group=hasty, async_op=True).get_future().wait()
        dist.barrier()

    run_dist(2, check)


def test_asking_for_a_future_again_does_not_restart_its_timeout(run_dist):
    def check(place):
        hasty = dist.new_group(timeout=timedelta(seconds=0.5))
        if place.rank == 0:
            work = dist.all_reduce(torch.ones(1), group=hasty, async_op=True)
            wait_until(lambda: work.get_future().done())
            with pytest.raises(RuntimeError, match="TimeoutError"):
                work.get_future().wait()
        dist.barrier()

    run_dist(2, check)


def test_a_futures_callback_may_wait_for_another(run_dist):
    def check(place):
        x = torch.ones(1 << 18)

        def start():
            return dist.all_reduce(x, async_op=True).get_future()

        if place.rank == 0:
            chained = start().then(lambda _: start().wait())
        place.meet()
        if place.rank == 1:
            chained = start().then(lambda _: start().wait())
        assert (chained.wait()[0] == 4).all()

    run_dist(2, check)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13's barrier")
def test_a_barrier_takes_its_own_timeout(run_dist):
    def check(place):
        if place.rank == 0:
            with pytest.raises(tw.TimeoutError):
                dist.barrier(timeout=timedelta(seconds=0.05))
        place.meet()

    run_dist(2, check)


def test_monitored_barrier_names_the_missing_ranks_and_can_be_repeated(run_dist):
    def check(place):
        dist.monitored_barrier()
        if place.rank == 0:
            with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass"):
                dist.monitored_barrier(timeout=timedelta(seconds=0.05))
        place.meet()
        if place.rank:
            with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass"):
                dist.monitored_barrier()
        dist.monitored_barrier(wait_all_ranks=True)
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        place.meet()  # gloo drops what is in flight when a rank leaves

    run_dist(3, check)


def test_a_monitored_barrier_works_after_one_that_a_rank_skipped(run_dist):
    def check(place):
        group = dist.new_group()
        for between in group, dist.group.WORLD:
            for _ in range(2 if place.rank == 0 else 0):
                with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass"):
                    dist.monitored_barrier(group, timedelta(seconds=0.01))
            dist.barrier(between)
            dist.monitored_barrier(group, timedelta(seconds=30))

    run_dist(3, check)


def test_bad_arguments_are_refused_and_change_nothing(run_dist):
    def check(place):
        x, three = torch.ones(2), torch.ones(3)
        for call, text in [
            (lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)), "PREMUL_SUM"),
            (lambda: dist.all_reduce(x.long(), dist.ReduceOp.AVG), "int64"),
            (lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX), "only be summed"),
            (lambda: dist.group.WORLD.reduce([x, x]), "a list of one from each rank"),
            (lambda: dist.broadcast(x, 2), "root"),
            (lambda: dist.all_gather([x], x), "each of 2 ranks"),
            (lambda: dist.all_gather([three, three], x), r"float32\[2\] against float32\[3\]"),
            (lambda: dist.all_gather_single(three, x), "3 elements"),
            (lambda: dist.reduce_scatter_single(x, torch.ones(4).int()), "int32"),
            (lambda: dist.all_to_all_single(three, three), "3 rows"),
            (lambda: dist.all_to_all_single(x, three, [1, 1], [1, 1]), r"sizes \[1, 1\]"),
        ] * place.rank:
            with pytest.raises(ValueError, match=text) as caught:
                call()
            assert isinstance(caught.value, RuntimeError)
        dist.barrier()

    run_dist(2, check)
