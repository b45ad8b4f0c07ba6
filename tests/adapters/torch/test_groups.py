"""Making and ending groups, alone and beside other backends."""

import os
import threading

import pytest
from support.process_groups import keep_if_gloo

import tensorwire as tw

torch = pytest.importorskip("torch")
dist = torch.distributed


def total(value, group=None):
    dist.all_reduce(x := torch.tensor([value]), group=group)
    return x.item()


def is_ours(work):
    work.wait()
    return type(work).__module__.startswith("tensorwire")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13's sort_ranks")
def test_subgroups(run_dist):
    def check(place):
        pair = dist.new_group([2, 0], group_desc="pair", sort_ranks=False)
        if place.rank != 1:
            assert (pair.rank(), pair.size()) == (1 - place.rank // 2, 2)
            assert (pair.name(), pair.group_name, pair.group_desc) == ("tensorwire", "1", "pair")
            assert total(place.rank + 1, pair) == 4
            dist.destroy_process_group(pair)
            with pytest.raises(tw.ClosedError):
                pair.barrier().wait()
        if place.rank:
            assert total(1, dist.new_group([1, 2], use_local_synchronization=True)) == 2
        assert total(1) == 3

    run_dist(3, check)


@pytest.mark.parametrize(("world", "inner"), [("gloo", "tensorwire"), ("tensorwire", "gloo")])
def test_a_subgroup_may_use_another_backend_than_the_world(run_dist, world, inner):
    def check(place):
        group = dist.new_group([1, 2], backend=inner)
        if place.rank:
            assert total(place.rank, group) == 3
            assert is_ours(dist.barrier(group, async_op=True)) == (inner == "tensorwire")
        assert total(1) == 3

    run_dist(3, check, backend=world)


def test_destroy_and_init_again_on_one_store_leaves_nothing_open(dist_forker):
    def check(place):
        store, held = dist.FileStore(str(place.folder / "store"), -1), []
        for turn in range(5):
            dist.init_process_group("tensorwire", store=store, rank=place.rank, world_size=3)
            assert total(turn, dist.new_group()) == total(turn) == 3 * turn
            dist.destroy_process_group()
            place.meet()
            held.append((len(os.listdir("/proc/self/fd")), threading.active_count()))
        assert held[-1] <= held[1]

    dist_forker.run(3, check)


def test_init_again_while_others_are_still_in_the_old_group(dist_forker):
    def check(place):
        store = dist.FileStore(str(place.folder / "store"), -1)
        for turn in range(9):
            dist.init_process_group("tensorwire", store=store, rank=place.rank, world_size=3)
            if place.rank == turn % 3:  # it stays until the others have left
                with pytest.raises(tw.PeerLostError):
                    dist.recv(torch.zeros(1))
            dist.destroy_process_group()

    dist_forker.run(3, check)


def test_abort_does_not_wait_for_sends(run_dist):
    def check(place):
        if place.rank == 0:
            dist.isend(torch.ones(1 << 20), 1)
            pending = dist.barrier(async_op=True)
            dist.distributed_c10d._abort_process_group()
            with pytest.raises(tw.ClosedError):
                pending.wait()
        place.meet()

    run_dist(2, check, timeout=1000)


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:tensorwire", "cuda:tensorwire,cpu:gloo"])
def test_a_cpp_backend_named_for_a_device_serves_it(run_dist, backend):
    def check(place):
        assert {device.type for device in dist.group.WORLD._device_types} == {"cpu", "cuda"}
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
        keep_if_gloo(place, dist.group.WORLD._get_backend(torch.device("cpu")))
        for group in (None, dist.new_group()):
            assert not is_ours(dist.all_reduce(x := torch.ones(1), group=group, async_op=True))
            assert not is_ours((dist.isend, dist.irecv)[place.rank](x, 1 - place.rank, group))
            assert x == 2
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        with model.join():
            for _ in range(2 + 10 * place.rank):
                model(torch.ones(2)).backward()

    run_dist(2, check, backend=backend)


def test_we_serve_the_cpu_beside_another_backend(dist_forker):
    """Meta tensors and a recording backend stand in for CUDA and NCCL."""

    def check(place):
        calls = []

        class Recorder(dist.ProcessGroup):
            supports_coalescing = True

            def _get_backend(self, device):
                return self

        for name in (
            "allreduce",
            "send",
            "recv",
            "_start_coalescing",
            "_end_coalescing",
            "shutdown",
        ):
            setattr(Recorder, name, lambda *_, name=name: calls.append(name))
        dist.Backend.register_backend("recorder", lambda _, r, n, __: Recorder(r, n), devices=[])
        store = f"file://{place.folder}/store"
        dist.init_process_group(
            "cpu:tensorwire,meta:recorder", store, rank=place.rank, world_size=2
        )
        assert total(1) == 2 and is_ours(dist.barrier(async_op=True)) and not calls
        dist.all_reduce(x := torch.ones(1, device="meta"))
        dist.batch_isend_irecv(
            [dist.P2POp(op, x, 1 - place.rank) for op in (dist.isend, dist.irecv)]
        )
        dist.destroy_process_group()
        return calls

    expected = ["allreduce", "_start_coalescing", "send", "recv", "_end_coalescing", "shutdown"]
    assert dist_forker.run(2, check) == [expected] * 2


def test_a_backend_that_cannot_be_made_is_not_silently_dropped(dist_forker):
    def check(place):
        with pytest.raises((ValueError, RuntimeError), match=r"'cuda:ucc' before|have UCC"):
            dist.init_process_group(
                "cpu:tensorwire,cuda:ucc", store=dist.HashStore(), rank=0, world_size=1
            )

    dist_forker.run(1, check)


def test_nccl_is_made_or_its_absence_is_named(dist_forker):
    def check(place):
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        if dist.is_nccl_available() and torch.cuda.is_available():
            dist.init_process_group("cpu:tensorwire,cuda:nccl", **options)
            assert not is_ours(dist.all_reduce(torch.ones(1, device="cuda"), async_op=True))
            assert is_ours(dist.all_reduce(torch.ones(1), async_op=True))
            dist.destroy_process_group()
        else:
            with pytest.raises((RuntimeError, ValueError), match=r"(?i)nccl"):
                dist.init_process_group("cpu:tensorwire,cuda:nccl", **options)

    dist_forker.run(1, check)


def test_members_alone_can_make_a_group_whatever_others_they_are_in(run_dist):
    def check(place):
        dist.new_group([0, 2])
        for _ in range(2):
            group = dist.new_group([0, 1, 2], use_local_synchronization=True)
            dist.all_reduce(x := torch.ones(1), group=group)
            assert x.item() == 3

    run_dist(3, check, timeout=20)


def test_destroy_in_a_handler_does_not_wait_for_a_peer(run_dist):
    def check(place):
        if place.rank == 0:
            try:
                dist.isend(torch.ones(1 << 20), 1)
                raise KeyError("a bug in the training step")
            except KeyError:
                with pytest.warns(RuntimeWarning, match="rank 1"):
                    dist.destroy_process_group()
        place.meet()

    run_dist(2, check, timeout=3600)


def test_a_group_splits_and_merges(run_dist):
    def check(place):
        half = dist.group.WORLD.split_group([place.rank % 2, place.rank % 2 + 2])
        assert dist.group.WORLD.split_group([(place.rank + 1) % 4]) is None
        half.allreduce(x := torch.tensor([1.0 + place.rank])).wait()
        store = dist.FileStore(str(place.folder / "merged"))
        whole = half.merge_remote_group(store, place.size, group_name="whole")
        whole.allreduce(y := x.clone()).wait()
        place.meet()
        return half.rank(), x.item(), y.item()

    assert run_dist(4, check) == [(0, 4, 20), (0, 6, 20), (1, 4, 20), (1, 6, 20)]
