"""Staging, with every rank on the same real GPU."""

import copy
import dataclasses
import os
import signal

import numpy as np
import pytest
from support.status import until_blocked

torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")

from system.gpu.tools import LATE_CYCLES, MANY, holds, join_torch, late, numbers, on_gpus  # noqa: E402

import tensorwire as tw  # noqa: E402
from tensorwire import codecs  # noqa: E402

pytestmark = pytest.mark.gpu


@on_gpus(2, paths=("shm", "tcp"))
def test_tensors_are_ordered_with_their_streams(comm):
    stream = torch.cuda.Stream()
    for count in 1, 1000, MANY:
        values = numbers(count)
        if comm.rank == 0:
            comm.send(late(values), 1)
            comm.isend(late(values, stream), 1, stream=stream).wait()
            with torch.cuda.stream(stream):
                comm.send({"x": late(values, stream), "step": 7}, 1)
            comm.send(values, 1)
            comm.send(values, 1)
            continue
        assert holds(comm.recv(0), values)
        comm.irecv_into(out := late(-values, stream), 0, stream=stream).wait()
        stream.synchronize()
        assert holds(out, values)
        got = comm.recv(0, device="cpu")
        assert torch.equal(got["x"], values) and got["step"] == 7
        comm.recv_into(out := late(-values), 0)
        assert holds(out, values)
        assert holds(comm.recv(0, device="cuda"), values)


@on_gpus(1)
def test_dtypes_strides_and_autograd(comm):
    values = numbers(600).reshape(20, 30)
    for dtype in torch.bfloat16, torch.bool, torch.int64, torch.complex64, torch.float8_e4m3fn:
        got = comm.sendrecv(values.to(dtype).cuda().T, 0, 0)
        assert got.is_cuda and got.dtype == dtype
        assert got.cpu().tolist() == values.to(dtype).T.tolist()
    for shape in (), (3, 0):
        assert holds(comm.sendrecv(torch.ones(shape).cuda(), 0, 0), torch.ones(shape))
    whole = torch.zeros(20, 60).cuda()
    comm.send(values, 0)
    comm.recv_into(whole[:, ::2], 0)
    assert holds(whole[:, ::2], values) and not whole[:, 1::2].any()
    model, other = torch.nn.Linear(30, 20).cuda(), torch.nn.Linear(30, 20).cuda()
    comm.send(model.state_dict(), 0)
    comm.recv_into(dict(other.named_parameters()), 0)
    assert torch.equal(model.weight, other.weight) and other.weight.requires_grad


@on_gpus(1)
def test_a_dropped_tensor_is_not_reused_in_flight(comm):
    values = numbers(MANY)
    request = comm.isend(late(values), 0)
    others = [torch.full((MANY,), -1.0, device="cuda") for _ in range(4)]
    assert holds(comm.recv(0), values) and request.wait() is None and len(others) == 4


@on_gpus(1)
def test_a_transfer_waits_for_no_other_stream(comm):
    x, out = numbers(MANY).cuda(), torch.zeros(MANY, device="cuda")
    tw.wait_all([comm.irecv_into(out, 0), comm.isend(x, 0)])  # The first one pins the pool.
    busy = torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(100 * LATE_CYCLES)
    tw.wait_all([comm.irecv_into(out, 0), comm.isend(x, 0)])
    assert not busy.query()


@on_gpus(2)
def test_cupy_arrays(comm):
    import cupy

    values, stream = numbers(MANY).numpy(), torch.cuda.Stream()
    if comm.rank == 0:
        comm.send(cupy.asarray(values), 1)
        tensor = late(torch.from_numpy(values), stream)
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor)
        array = cupy.ndarray(MANY, "float32", cupy.cuda.MemoryPointer(memory, 0))
        comm.send(array[::2], 1, stream=stream)
        return
    got = comm.recv(0)
    assert isinstance(got, cupy.ndarray) and np.array_equal(got.get(), values)
    with cupy.cuda.Stream(non_blocking=True):
        out = cupy.zeros(MANY, "float32")
        comm.recv_into(out[::2], 0)
        assert np.array_equal(out.get()[::2], values[::2]) and not out.get()[1::2].any()


@pytest.mark.parametrize("codec", [None, codecs.Cast("float16")], ids=["plain", "cast"])
@on_gpus(2)
def test_a_channel_of_tensors_and_cupy_arrays(comm, codec):
    import cupy

    values = numbers(4096)
    with tw.Channel(comm, 1 - comm.rank, codec=codec) as channel:
        if comm.rank == 0:
            array, tensor = cupy.asarray(values.numpy()), late(values)
            channel.send((tensor, array))
            tensor.zero_()
            return
        ((tensor, array),) = channel
    assert holds(tensor, values) and np.array_equal(array.get(), values.numpy())


@on_gpus(2)
def test_collectives(comm):
    terms, rank = [numbers(MANY, seed) for seed in range(2)], comm.rank
    total = terms[0] + terms[1]
    assert holds(comm.all_reduce(late(terms[rank])), total)
    assert holds(comm.ibroadcast_into(late(terms[rank]), 1).wait(), terms[1])
    assert holds(comm.reduce_scatter(late(terms[rank])), total.tensor_split(2)[rank])
    assert holds(comm.all_gather(late(terms[rank]))[1 - rank], terms[1 - rank])


@on_gpus(2)
def test_blocks_of_a_paged_cache(comm):
    Blocks = tw.register(dataclasses.make_dataclass("Blocks", ["request", "blocks"]))
    stream = torch.cuda.Stream()
    caches = [numbers(2 * 600 * 8192, seed).view(2, 600, 8192) for seed in range(2)]
    ids = [torch.randperm(600, generator=torch.Generator().manual_seed(n))[:400] for n in range(2)]
    expected = caches[1].index_copy(1, ids[1], caches[0].index_select(1, ids[0]))
    for dtype in torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128:
        indices = ids[comm.rank].cuda()
        cache = late(caches[comm.rank].to(dtype), stream)
        mine = Blocks("r" * 1000 * (1 - comm.rank), tw.take(cache, indices, 1))
        if comm.rank == 0:
            comm.send(mine, 1, stream=stream)
        else:
            assert comm.recv_into(mine, 0, stream=stream).value.request == "r" * 1000
            assert torch.equal(cache.cpu().view(torch.uint8), expected.to(dtype).view(torch.uint8))
    table = late(torch.ones(8, 4))
    comm.all_reduce(tw.take(table.T, [3, 1]))
    assert holds(table, torch.tensor([1.0, 2, 1, 2]).expand(8, 4))


@on_gpus(1)
def test_slices_of_cupy_arrays(comm):
    import cupy

    values = numbers(6000).numpy().reshape(3, 20, 100)
    source, out = cupy.asarray(values), cupy.zeros((3, 20, 200), "float32")
    request = comm.isend(tw.take(source, cupy.asarray([7, 0, 7]), 1), 0)
    comm.recv_into(tw.take(out[..., ::2], [19, 2, 3], 1), 0)
    expected = np.zeros(out.shape, "float32")
    expected[:, [19, 2, 3], ::2] = values[:, [7, 0, 7]]
    assert request.wait() is None and np.array_equal(out.get(), expected)


@on_gpus(2, joins=False)
def test_the_backend_and_torch_communicator(side):
    from tensorwire.compat import TorchCommunicator

    dist, rank = join_torch(side, "tensorwire"), side.rank
    comm, stream = TorchCommunicator(dist.group.WORLD), torch.cuda.Stream()
    receive = comm.irecv(out := torch.zeros(MANY).cuda(), src=1 - rank)
    comm.send(late(numbers(MANY, rank), stream), dst=1 - rank, stream=stream)
    assert receive.wait() and holds(out, numbers(MANY, 1 - rank))

    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4).cuda()
    alone, inputs = copy.deepcopy(model), torch.randn(2, 8, 16).cuda()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(inputs[rank]).square().mean().backward()
    alone(inputs).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, alone.weight.grad)
    dist.destroy_process_group()


@on_gpus(2, joins=False)
def test_ctrl_c_ends_ddps_wait(side):
    join_torch(side, "tensorwire")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4).cuda())
    x = torch.ones(8, 16).cuda()
    for _ in range(2):  # DDP then has its final buckets.
        model(x).sum().backward()
    loss = model(x).sum()
    side.meet()
    if side.rank == 1:
        assert {one["kind"] for one in until_blocked(side.pids[0])} == {"collective"}
        os.kill(side.pids[0], signal.SIGINT)
        return
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
