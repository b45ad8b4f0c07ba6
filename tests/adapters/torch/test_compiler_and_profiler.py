"""Functional collectives, tensor subclasses, `torch.compile` and the profiler."""

import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed
BOTH = pytest.mark.parametrize("backend", ["tensorwire", "gloo"])


def test_a_pending_functional_result_is_waited_for(run_dist):
    def check(place):
        from torch.distributed._functional_collectives import all_reduce

        def pending():
            return all_reduce(torch.ones(100_000), "sum", dist.group.WORLD)

        dist.all_reduce(x := pending())
        assert (x == 4).all()
        dist.send(pending(), 1 - place.rank)
        dist.recv(x := pending(), 1 - place.rank)
        assert (x == 2).all()

    run_dist(2, check)


def test_dtensors_redistribute_but_cannot_be_sent(run_dist):
    def check(place):
        from torch.distributed.tensor import Partial, Shard, distribute_tensor

        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
        whole = torch.arange(24.0).reshape(4, 6)
        x = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        assert x.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor().equal(whole)
        assert x.sum().placements == (Partial(), Partial()) and x.sum().full_tensor() == 276
        for call in (lambda: dist.isend(x, 0), lambda: dist.all_reduce(x)):
            with pytest.raises(TypeError, match=r"DTensor .* to_local\(\)"):
                call()

    run_dist(4, check)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13's kernels")
@BOTH
def test_the_kernels_that_compiled_graphs_call(run_dist, backend):
    """On gloo this shows that other groups still reach torch's own kernels."""

    def check(place):
        from torch.ops import _c10d_functional as kernels

        peer = 1 - place.rank
        group = dist.new_group(backend=backend)
        x = torch.tensor([1.0, 2.0]) + 2 * place.rank
        for name in (group.group_name, group):
            out = kernels.all_gather_into_tensor_out(x, 2, name, out=torch.zeros(4))
            assert kernels.wait_tensor(out).tolist() == [1, 2, 3, 4]
            out = kernels.reduce_scatter_tensor_out(x, "sum", 2, name, out=torch.zeros(1))
            assert kernels.wait_tensor(out) == 4 + 2 * place.rank
        both = [x, torch.zeros(2)]
        handles = kernels.batch_p2p_ops(
            ["isend", "irecv"], [peer] * 2, [0, 0], both, group.group_name
        )
        sent, arrived = map(kernels.wait_tensor, handles)
        assert sent.numel() == 0 and arrived.tolist() == [1 + 2 * peer, 2 + 2 * peer]
        place.meet()

    run_dist(2, check)


def test_compiled_functions_may_communicate(run_dist):
    def check(place):
        sys.path.append(str(Path(__file__).parents[3]))  # Torch 2.9 imports this module by name.

        @torch.compile(backend="aot_eager")
        def step(x):
            y = torch.empty_like(x)
            work = dist.irecv(y, 1 - place.rank)
            dist.send(x + 1, 1 - place.rank)
            work.wait()
            dist.send(y * 2, 1 - place.rank)
            dist.recv(y, 1 - place.rank)
            dist.all_reduce(y)
            dist.barrier()
            return y - 1

        for _ in range(2):
            assert step(torch.full((3,), float(place.rank))).tolist() == [5] * 3

    run_dist(2, check)


def test_the_profiler_sees_each_call(run_dist):
    def check(place):
        x = torch.ones(2)
        with torch.profiler.profile() as profile:
            dist.all_reduce(x)
            dist.send(x, 1 - place.rank)
            dist.recv(x, 1 - place.rank)
        names = [event.name for event in profile.events() if event.name.startswith("tensorwire:")]
        return [name.partition(":")[2] for name in names]

    assert run_dist(2, check) == [["all_reduce", "send", "wait", "recv", "wait"]] * 2
