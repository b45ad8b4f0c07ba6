"""The torch backend on CUDA tensors, and the two communicator classes of pipeline trainers."""

import copy
from datetime import timedelta

import numpy as np
import pytest
from support.process_groups import add_newer_names
from support.simulator.nccl import State
from support.staging import MANY, gpu_ranks, numbers, same, simulate


def join(side, backend="tensorwire"):
    import torch.distributed as dist

    import tensorwire.torch  # noqa: F401

    store, timeout = f"file://{side.folder}/torch", timedelta(seconds=100)
    dist.init_process_group(backend, store, timeout, world_size=side.size, rank=side.rank)
    return dist


@gpu_ranks(2, torch=True, joins=False)
def test_the_backend_stages_cuda_tensors(side):
    gpu = simulate("torch")
    dist, rank, other = join(side), side.rank, 1 - side.rank
    add_newer_names(dist)
    assert "cuda:tensorwire" in dist.get_backend_config()
    terms = [numbers(MANY, seed) for seed in range(2)]
    gpu.use(gpu.stream())
    out = gpu.holding(-terms[0])
    works = [dist.irecv(out, other), dist.isend(gpu.holding(terms[rank]), other)]
    assert all(work.wait() for work in works) and gpu.holds(out, terms[other])

    x = gpu.holding(terms[rank])
    dist.all_reduce(x, async_op=True).wait()
    assert gpu.holds(x, sum(terms))
    both = gpu.empty((2 * MANY,), "float32")
    dist.all_gather_single(both, gpu.holding(terms[rank]))
    assert gpu.holds(both, np.concatenate(terms))
    dist.reduce_scatter_single(x, both)
    assert gpu.holds(x, 2 * terms[rank])
    dist.destroy_process_group()


@gpu_ranks(4, torch=True, joins=False)
def test_gpipe_on_a_subgroup_with_a_rank_mapping(side):
    import torch

    from tensorwire.compat import TorchCommunicator

    dist, stages = join(side), [3, 0, 2]
    group = dist.new_group(stages)
    if side.rank in stages:
        torch.manual_seed(0)
        layers = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in stages]
        whole = copy.deepcopy(torch.nn.Sequential(*layers))
        inputs, targets = torch.randn(2, 4, 5, 8)
        for x, y in zip(inputs, targets, strict=True):
            torch.nn.functional.mse_loss(whole(x), y).backward()

        stage = stages.index(side.rank)
        comm = TorchCommunicator(group, stages.__getitem__, dp_rank=stage, comm_group_size=3)
        gpipe(comm, stage, layers[stage], inputs, targets)
        for ours, expected in zip(
            layers[stage].parameters(), whole[stage].parameters(), strict=True
        ):
            assert ours.grad.abs().sum() > 0
            torch.testing.assert_close(ours.grad, expected.grad)
        comm.barrier()
    dist.barrier()


def gpipe(comm, stage, layer, inputs, targets):
    """Every micro-batch forward, and then every one backward."""
    import torch

    is_first, is_last = stage == 0, stage == comm.comm_group_size - 1
    arriving = []
    if not is_first:
        inputs = [torch.empty_like(x, requires_grad=True) for x in inputs]
        arriving = [comm.irecv(x, src=stage - 1) for x in inputs]
    outputs, leaving = [], []
    for x in inputs:
        if arriving:
            arriving.pop(0).wait()
        outputs.append(layer(x))
        if not is_last:
            leaving.append(comm.isend(outputs[-1].data, dst=stage + 1))
    for x, output, target in zip(inputs, outputs, targets, strict=True):
        if is_last:
            torch.nn.functional.mse_loss(output, target).backward()
        else:
            comm.recv(gradient := torch.empty_like(output), src=stage + 1)
            output.backward(gradient)
        if not is_first:
            comm.send(x.grad, dst=stage - 1)
    assert all(work.wait() for work in leaving)


def check_shared_methods(comm, rank, gpu, stream, maximum, has_all_to_all=True):
    """`rank` is 0 or 1, within the group."""
    terms = [numbers(9000, seed) for seed in range(2)]

    def mine():
        return gpu.holding(terms[rank], stream)

    def hold(arrays, *values):
        gpu.inner(stream).synchronize()
        return all(same(gpu.peek(x), y) for x, y in zip(arrays, values, strict=True))

    x = mine()
    comm.send(x, dst=1, stream=stream) if rank == 0 else comm.recv(x, src=0, stream=stream)
    assert hold([x], terms[0])
    comm.broadcast(x := mine(), src=1, stream=stream)
    assert hold([x], terms[1])
    comm.reduce(x := mine(), dst=1, stream=stream)
    assert rank == 0 or hold([x], sum(terms))
    comm.all_reduce(x := mine(), stream=stream, op=maximum)
    assert hold([x], np.maximum(*terms))
    comm.gather(mine(), gather_list=(outs := [mine(), mine()]), dst=1, stream=stream)
    assert hold(outs, terms[0], terms[rank])
    comm.all_gather(mine(), output_tensor_list=(outs := [mine(), mine()]), stream=stream)
    assert hold(outs, *terms)
    if has_all_to_all:
        outs = [mine(), mine()]
        comm.all_to_all(output_tensor_list=outs, input_tensor_list=[mine(), mine()], stream=stream)
        assert hold(outs, *terms)
    return terms, mine, hold


@pytest.mark.parametrize("backend", ["tensorwire", "gloo"])
@gpu_ranks(3, torch=True, joins=False)
def test_torch_communicator_on_gpu_tensors(side, backend):
    from tensorwire.compat import TorchCommunicator

    dist, members = (
        join(side, "cpu:gloo" if backend == "gloo" else "cpu:tensorwire,cuda:tensorwire"),
        [1, 2],
    )
    group = dist.new_group(members)
    if side.rank in members:
        gpu, rank = simulate("torch"), members.index(side.rank)
        comm, stream = TorchCommunicator(group, to_global_rank=members.__getitem__), gpu.stream()
        checks = comm, rank, gpu, stream, dist.ReduceOp.MAX, backend != "gloo"
        terms, mine, hold = check_shared_methods(*checks)
        receive = comm.irecv(out := mine(), src=1 - rank, stream=stream)
        comm.isend(mine(), dst=1 - rank, stream=stream).wait()
        assert receive.wait() and receive.is_completed() and hold([out], terms[1 - rank])
    side.meet()


@gpu_ranks(3, torch=True, joins=False)
def test_nccl_communicator(side):
    from tensorwire.compat import NCCLCommunicator

    join(side)
    if side.rank > 0:
        State.folder, rank = side.folder, side.rank - 1
        cupy, gpu = simulate("cupy"), simulate("torch")
        comm = NCCLCommunicator(comm_rank=rank, cuda_id=1, comm_group_size=2, comm_name="pipeline")
        stream = gpu.stream()
        terms, mine, hold = check_shared_methods(comm, rank, gpu, stream, maximum=2)
        comm.scatter(x := mine(), scatter_list=[mine(), mine()], src=1, stream=stream)
        assert hold([x], terms[1]) and x.device.index == 1
        comm.all_reduce_opt(x := mine(), buffer=[], stream=stream, caller=None)
        assert hold([x], sum(terms))
        for given in None, cupy.stream():
            x = gpu.holding(terms[rank])
            gpu.inner().synchronize()
            comm.all_reduce(x, given, 3)
            cupy.inner(given).synchronize()
            assert gpu.holds(x, np.minimum(*terms))
        comm.store_set(f"from {rank}", "hello")
        assert comm.store_get(f"from {1 - rank}") == b"hello"
        comm.close()
        assert State.ended == ["destroy"]
    NCCLCommunicator.barrier()
