"""`tensorwire.compat.paddle.ProcessGroup`, on Paddle's tensors and Paddle's `TCPStore`."""

import functools
import itertools
import os
import signal
from datetime import timedelta

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.base import core
from support.children import DEADLINE, free_port, wait_until

import tensorwire as tw
from tensorwire.compat.paddle import ProcessGroup

pytestmark = pytest.mark.interop

LARGE = 600_000
OPS = {"SUM": np.add, "MAX": np.maximum, "MIN": np.minimum, "PRODUCT": np.multiply}


@pytest.fixture
def run(interop_forker, test_host):
    """Run `body(group, place)` in each rank. Paddle's store listens on every interface."""

    def in_ranks(size, body, **options):
        return interop_forker.run(size, be_rank, body, free_port(), **options)

    return in_ranks


def be_rank(place, body, port):
    if place.rank == 0:
        place.store = core.TCPStore("127.0.0.1", port, True, 1, DEADLINE)
    place.meet()
    if place.rank != 0:
        place.store = core.TCPStore("127.0.0.1", port, False, 1, DEADLINE)
    group = ProcessGroup.create(place.store, place.rank, place.size)
    place.meet()
    return body(group, place)


def data(seed, count=6, dtype="float32"):
    return np.random.default_rng(seed).integers(1, 5, (2, count // 2)).astype(dtype)


def tensor(*args):
    return paddle.to_tensor(data(*args))


def holds(x, expected):
    return isinstance(x, paddle.Tensor) and np.array_equal(x.numpy(), expected)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_any_pair_talks_in_both_directions(run, transport):
    def body(group, place):
        assert (group.rank(), group.size(), group.name()) == (place.rank, 4, "GLOO")
        pairs = itertools.permutations(range(4), 2)
        for seed, ((src, dst), count) in enumerate(itertools.product(pairs, (6, LARGE))):
            if place.rank in (src, dst):
                x = tensor(seed, count) if place.rank == src else paddle.zeros([2, count // 2])
                task = group.send(x, dst) if place.rank == src else group.recv(x, src, True)
                assert task.is_sync() and task.is_completed() and task.wait()
                assert holds(x, data(seed, count))

    run(4, body, env={"TENSORWIRE_TRANSPORT": transport})


def test_asynchronous_calls_return_at_once_and_finish_by_themselves(run):
    def body(group, place):
        peer = 1 - place.rank
        arriving, total = paddle.zeros([2, LARGE // 2]), tensor(place.rank)

        def begin():
            return [
                group.recv(arriving, peer, sync_op=False),
                group.send(tensor(place.rank, LARGE), peer, sync_op=False),
                group.all_reduce(total, core.ReduceOp.SUM, False),
            ]

        if place.rank == 0:
            tasks = begin()
            assert not any(task.is_completed() or task.is_sync() for task in tasks)
            for timeout in (timedelta(milliseconds=10), 0.01):
                with pytest.raises(tw.TimeoutError):
                    tasks[0].wait(timeout)
        place.meet()
        if place.rank == 1:
            tasks = begin()
        wait_until(lambda: all(task.is_completed() for task in tasks))
        assert holds(arriving, data(peer, LARGE)) and holds(total, data(0) + data(1))
        tasks[0].synchronize()

    run(2, body, env={"TENSORWIRE_BUDGET": "0"})


@pytest.mark.parametrize("sync_op", [True, False])
def test_every_collective(run, sync_op):
    def body(group, place):
        rank = place.rank
        for count, dtype in ((6, "int64"), (6, "float16"), (LARGE, "float32")):
            every = [data(seed, count, dtype) for seed in range(3)]

            def copies(*ranks, every=every):
                return [paddle.to_tensor(every[one]) for one in ranks]

            for name, combine in OPS.items():
                x, y = copies(rank, rank)
                group.all_reduce(x, getattr(core.ReduceOp, name), sync_op).wait()
                group.reduce(y, 1, getattr(core.ReduceOp, name), sync_op).wait()
                combined = functools.reduce(combine, every)
                assert holds(x, combined) and holds(y, combined if rank == 1 else every[rank])

            own, x, y, *out = copies(*[rank] * 6)
            group.broadcast(x, 2, sync_op).wait()
            group.scatter(y, copies(1, 2, 0) if rank == 1 else [], 1, sync_op).wait()
            group.all_gather(out, own, sync_op).wait()
            assert holds(x, every[2]) and holds(y, every[(rank + 1) % 3])
            assert all(map(holds, out, every))

            whole = paddle.zeros([6, count // 2], dtype)
            group.all_gather_into_tensor(whole, own, sync_op).wait()
            group.scatter_tensor(y, whole, 0, sync_op).wait()
            assert holds(whole, np.concatenate(every)) and holds(y, every[rank])

            out = copies(0, 0, 0) if rank == 2 else []
            group.gather(own, out, 2, sync_op).wait()
            assert all(map(holds, out, every))
            group.barrier().wait()

    run(3, body)


def test_the_older_forms_give_what_paddles_gloo_group_gives(run):
    def calls(group, rank):
        x, y, z, part = (tensor(rank + seed) for seed in (0, 10, 20, 30))
        whole = paddle.zeros([4, 3])
        group.allreduce(x, core.ReduceOp.MAX).wait()
        group.broadcast(y, 1).wait()
        group.reduce(z, 0).wait()
        group.all_gather(x + rank, whole).wait()
        group.scatter(whole, part, 1).wait()
        (group.recv if rank else group.send)(y, 1 - rank).wait()
        group.barrier().wait()
        return [one.numpy().tolist() for one in (x, y, whole, part, *[z][rank:])]

    def body(group, place):
        os.environ["PADDLE_TRAINER_ID"] = str(place.rank)
        original = core.ProcessGroupGloo.create(place.store, place.rank, 2, 1)
        assert calls(group, place.rank) == calls(original, place.rank)
        place.meet()

    run(2, body)


def test_it_serves_paddles_own_functions(run):
    def body(ours, place):
        rank = place.rank
        group = dist.collective.Group(rank, 7, [0, 1, 2], ours)
        x, y, z, gathered, objects = tensor(rank), tensor(9), tensor(9), [], []
        dist.all_gather(gathered, x, group)
        dist.scatter(z, gathered[::-1], 0, group)
        dist.all_gather_object(objects, {"rank": rank}, group)
        steps = [(dist.isend, z, (rank + 1) % 3), (dist.irecv, y, (rank - 1) % 3)]
        for task in dist.batch_isend_irecv([dist.P2POp(*step, group) for step in steps]):
            task.wait()
        dist.all_reduce(x, dist.ReduceOp.MIN, group, sync_op=False).wait()
        dist.barrier(group)
        assert objects == [{"rank": one} for one in range(3)]
        assert holds(z, data(2 - rank)) and holds(y, data(2 - (rank - 1) % 3))
        assert holds(x, np.min([data(one) for one in range(3)], axis=0))

    run(3, body)


def test_groups_share_a_store_and_an_id_can_be_used_again(run):
    def body(group, place):
        for _ in range(2):
            if place.rank:
                pair, x = ProcessGroup.create(place.store, place.rank - 1, 2, 5), tensor(place.rank)
                pair.all_reduce(x, core.ReduceOp.AVG)
                assert holds(x, (data(1) + data(2)) / 2)
                pair.close()
            group.barrier()

    run(3, body)


def test_bad_input_raises_and_loses_nothing(run):
    def body(group, place):
        if place.rank == 0:
            group.send(tensor(0), 1)
        else:
            out = paddle.zeros([6], "int32")
            with pytest.raises(tw.MismatchError, match=r"float32.*int32"):
                group.recv(out, 0, False).wait()
            assert not out.numpy().any()
            group.recv(out := paddle.zeros([3, 2]), 0)
            assert holds(out, data(0).reshape(3, 2))
        with pytest.raises(ValueError, match="2 is not a rank"):
            group.send(tensor(0), 2)
        for call in group.recv, group.broadcast, group.all_reduce:
            with pytest.raises(TypeError, match="a tensor to fill, not int"):
                call([0, 0], 0)
        with pytest.raises(TypeError, match="ReduceOp"):
            group.all_reduce(tensor(0), "sum")
        with pytest.raises(ValueError, match="ReduceOp"):
            group.all_reduce(tensor(0), 9)
        with pytest.raises(ValueError, match="each of 2 ranks"):
            group.all_gather([tensor(0)], tensor(0), True)
        group.barrier()

    run(2, body)


def test_a_killed_rank_fails_its_tasks_only(run):
    def body(group, place):
        task = place.rank != 2 and group.recv(tensor(0), 2, False)
        place.meet()
        if place.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tw.PeerLostError, match="rank 2"):
            task.wait()
        x = tensor(place.rank)
        (group.recv if place.rank else group.send)(x, 1 - place.rank)
        assert holds(x, data(0))

    run(3, body, killed=[2])
