"""What arrives, and where."""

import asyncio
import sys

import numpy as np
import pytest
from support.ranks import PATHS
from support.simulator import gpu as simulator
from support.staging import (
    FEW,
    MANY,
    PINNED,
    TWO_PATHS,
    both_libraries,
    gpu_ranks,
    numbers,
    same,
    simulate,
)

import tensorwire as tw


@pytest.mark.slow
@both_libraries
@gpu_ranks(2, paths=tuple(PATHS), torch=True)
def test_every_pairing_of_gpu_and_host(comm, library):
    gpu = simulate(library)
    for count in (0, 1, FEW, 4097, MANY):
        values = numbers(count, count)
        if comm.rank == 0:
            comm.send(gpu.holding(values), 1)
            tw.wait_all([comm.isend(gpu.holding(values), 1) for _ in range(3)])
            comm.send(values, 1)
            continue
        assert gpu.holds(comm.recv(0), values)
        assert gpu.holds(comm.irecv(0).wait(), values)
        first, host, second = gpu.holding(-values), np.zeros_like(values), gpu.holding(-values)
        assert comm.recv_into(first, 0).nbytes == values.nbytes and gpu.holds(first, values)
        comm.recv_into(host, 0)
        assert same(host, values)
        comm.irecv_into(second, 0).wait()
        assert gpu.holds(second, values)


@both_libraries
@gpu_ranks(2, paths=TWO_PATHS, torch=True)
def test_a_tree_is_one_message(comm, library):
    gpu = simulate(library)
    big, small, host = numbers(MANY, 1), numbers(FEW, 2), numbers(50_000, 3)
    if comm.rank == 0:
        tree = {"a": host[::2], "b": [gpu.holding(big), gpu.holding(small)], "c": host}
        comm.send(tree | {"text": "x" * 70_000, "step": 7}, 1)
        comm.send(tree, 1)
        comm.send(tree, 1)
        return
    status = comm.probe(0, timeout=60)
    assert status.nbytes == big.nbytes + small.nbytes + host.nbytes * 3 // 2 + 70_000
    got = comm.recv(0)
    assert gpu.holds(got["b"][0], big) and gpu.holds(got["b"][1], small)
    assert same(got["a"], host[::2]) and same(got["c"], host)
    assert (got["text"], got["step"]) == ("x" * 70_000, 7)
    for keys in ("abc", "cba"):
        buffers = {
            "a": gpu.holding(-host[::2]),
            "b": [gpu.holding(-big), np.zeros_like(small)],
            "c": np.zeros_like(host),
        }
        comm.recv_into({key: buffers[key] for key in keys}, 0)
        assert gpu.holds(buffers["a"], host[::2]) and gpu.holds(buffers["b"][0], big)
        assert same(buffers["b"][1], small) and same(buffers["c"], host)


@both_libraries
@gpu_ranks(1, torch=True)
def test_strides_shapes_and_dtypes(comm, library):
    gpu = simulate(library)
    values = numbers(300 * 200).reshape(300, 200)
    whole = gpu.holding(np.zeros((200, 600), "float32"))
    sending = comm.isend(gpu.view(gpu.holding(values), lambda x: x.T), 0)
    comm.recv_into(gpu.view(whole, lambda x: x[:, ::2]), 0)
    sending.wait()
    assert same(gpu.peek(whole)[:, ::2], values.T) and not gpu.peek(whole)[:, 1::2].any()
    for dtype in ("bool", "int8", "float16", "complex64", "int64"):
        for shape in ((), (3, 0), (2, 3)):
            some = np.ones(shape, dtype)
            assert gpu.holds(comm.sendrecv(gpu.holding(some), 0, 0), some)
    last = gpu.view(gpu.holding(values), lambda x: x[-1:, 7])
    assert gpu.holds(comm.sendrecv(last, 0, 0), values[-1:, 7])


@gpu_ranks(1, torch=True)
def test_what_is_particular_to_torch(comm):
    import torch

    gpu = simulate("torch")
    halves = gpu.empty((FEW,), "bfloat16")
    gpu.write(halves, numbers(FEW) % 64)
    comm.send(halves, 0)
    assert comm.probe(0).dtype == torch.bfloat16
    weight = gpu.empty((FEW,), "bfloat16").requires_grad_()
    version = weight._version
    comm.recv_into(weight, 0)
    assert same(gpu.peek(weight), numbers(FEW) % 64) and weight._version > version

    twisted = np.array([1 + 2j, 3 - 4j], "complex64")
    assert gpu.holds(comm.sendrecv(gpu.holding(twisted).conj(), 0, 0), twisted.conj())
    with torch.inference_mode():
        comm.send(twisted, 0)
        out = gpu.empty((2,), "complex64")
        comm.recv_into(out, 0)
    assert gpu.holds(out, twisted)
    with pytest.raises(ValueError, match="conjugated"):
        comm.recv_into(gpu.holding(twisted).conj(), 0)
    with pytest.raises(ValueError, match=r"out\['x'\].*expanded"):
        comm.recv_into({"x": gpu.view(halves, lambda x: x.expand(2, FEW))}, 0)


@both_libraries
@gpu_ranks(2, paths=TWO_PATHS, torch=True)
def test_a_receiver_without_a_gpu_gets_host_arrays(comm, library):
    import torch

    values = numbers(MANY)
    if comm.rank == 0:
        comm.send(simulate(library).holding(values), 1)
        return
    torch.cuda.is_available = lambda: False
    sys.modules["cupy"] = sys.modules["cupy.cuda"] = None
    with pytest.raises(ValueError, match="not a GPU that torch or CuPy can use"):
        comm.recv(0, device="cuda")
    got = comm.recv(0)
    assert type(got) is (torch.Tensor if library == "torch" else np.ndarray) and same(got, values)


@both_libraries
@gpu_ranks(1, torch=True)
def test_device_chooses_where_a_value_lands(comm, library):
    import torch

    gpu, values = simulate(library), numbers(FEW)
    x = gpu.holding(values)
    for device, index in (None, 0), ("cuda", 0), (1, 1), ("cuda:1", 1), (torch.device("cuda:1"), 1):
        got = comm.sendrecv(x, 0, 0, device=device)
        assert gpu.index(got) == index and gpu.holds(got, values)
    assert gpu.holds(comm.sendrecv(got, 0, 0), values)
    comm.send(x, 0)
    got = comm.irecv(0, device="cpu").wait()
    assert type(got) is (torch.Tensor if library == "torch" else np.ndarray) and same(got, values)
    simulator.current.device = 1
    assert gpu.index(comm.sendrecv(x, 0, 0)) == 1

    comm.send([torch.from_numpy(values), values], 0)
    for bad, error in ("tpu", ValueError), ("cuda:2", ValueError), (1.5, TypeError):
        with pytest.raises(error, match="device"):
            comm.recv(0, device=bad)
    if library == "cupy":
        with pytest.raises(tw.Error, match="torch's, which cannot use that GPU"):
            comm.recv(0, device="cuda")
        assert same(comm.recv(0)[0], values)
    else:
        (tensor, array), _ = comm.recv_from(0, device="cuda")
        assert gpu.holds(tensor, values) and type(array) is np.ndarray


@pytest.mark.parametrize("major", [13, 14])
@gpu_ranks(1, torch=True)
def test_either_library_takes_any_kind_of_stream(comm, major):
    libraries = simulate("cupy", major), simulate("torch")
    values = numbers(FEW)
    for gpu in libraries:
        for owner in libraries:
            stream = owner.stream()
            for given in stream, owner.inner(stream).handle:
                x = gpu.holding(-values)
                gpu.inner().synchronize()
                owner.inner(stream).put(lambda x=x, gpu=gpu: fill_now(gpu, x, values))
                assert gpu.holds(comm.sendrecv(x, 0, 0, stream=given), values)
        assert gpu.holds(comm.sendrecv(gpu.holding(values), 0, 0, stream=0), values)
        with pytest.raises(TypeError, match="stream must be"):
            comm.send(x, 0, stream="fast")
        simulator.current.device = 1
        elsewhere = gpu.stream()
        simulator.current.device = 0
        with pytest.raises(ValueError, match="stream is on GPU 1"):
            comm.isend(x, 0, stream=elsewhere)
        assert comm.probe(0) is None
        with pytest.raises(tw.Error, match="stream is on GPU 1"):
            comm.send(gpu.holding(values), 0)
            comm.recv(0, stream=elsewhere)
        assert gpu.holds(comm.recv(0), values)


def fill_now(gpu, array, values):
    stream = gpu.stream()
    gpu.write(array, values, stream)
    gpu.inner(stream).synchronize()


@gpu_ranks(2, paths=TWO_PATHS)
def test_many_transfers_share_a_bounded_pool(comm):
    gpu, other = simulate(), 1 - comm.rank
    counts = [20_000 + 1000 * n for n in range(24)]
    outs = [gpu.empty((count,), "float32") for count in counts]
    sends = [
        comm.isend(gpu.holding(numbers(count, comm.rank)), other, tag)
        for tag, count in enumerate(counts)
    ]
    receives = [comm.irecv_into(outs[tag], other, tag) for tag in reversed(range(len(counts)))]
    tw.wait_all(sends + receives)
    assert all(gpu.holds(out, numbers(n, other)) for out, n in zip(outs, counts, strict=True))
    assert [block.size for block in simulator.pinned] == [PINNED]


@gpu_ranks(1)
def test_requests_can_be_awaited(comm):
    gpu, values = simulate(), numbers(MANY)
    out = gpu.holding(-values)

    async def exchange():
        await asyncio.gather(comm.irecv_into(out, 0), comm.isend(gpu.holding(values), 0))

    asyncio.run(exchange())
    assert gpu.holds(out, values)
