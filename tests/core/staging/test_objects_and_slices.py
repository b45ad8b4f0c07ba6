"""Registered objects, plain leaves and `tw.take`, with arrays that are on a GPU."""

import dataclasses

import numpy as np
import pytest
from support.staging import FEW, MANY, TWO_PATHS, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw
from tensorwire import lowlevel


@gpu_ranks(2, paths=TWO_PATHS)
def test_plain_leaves_shift_the_arrays_in_the_payload(comm):
    State = tw.register(dataclasses.make_dataclass("State", ["name", "w", "note", "b"]))
    gpu, w, b = simulate(), numbers(MANY), numbers(FEW)

    def state(sign, text):
        return State(text, gpu.holding(sign * w), text, gpu.holding(sign * b))

    def is_whole(got, text):
        return gpu.holds(got.w, w) and gpu.holds(got.b, b) and got.name == got.note == text

    for theirs, ours in ("x" * 300_001, ""), ("", "y" * 900_000):
        if comm.rank == 0:
            comm.side.meet()
            for _ in range(2):
                comm.send(state(1, theirs), 1)
            comm.broadcast_into(state(1, theirs), 0)
            continue
        request = comm.irecv_into(out := state(-1, ours), 0)
        comm.side.meet()
        assert is_whole(got := request.wait().value, theirs) and got.w is out.w
        assert is_whole(comm.recv(0), theirs)
        assert is_whole(got := comm.broadcast_into(out := state(-1, ours), 0), theirs)
        assert got.w is out.w


@both_libraries
@gpu_ranks(2, torch=True)
def test_scattered_blocks_move_on_late_streams(comm, library):
    gpu = simulate(library)
    stream = gpu.stream()
    # The first has more indices than a pinned piece holds.
    for shape, axis in ((6000, 3), 0), ((2, 40, 1100), 1), ((5, 7), 1):
        caches = [numbers(np.prod(shape), rank).reshape(shape) for rank in range(2)]
        ids = [np.random.default_rng(rank).permutation(shape[axis])[::2] for rank in range(2)]
        cache = gpu.holding(caches[comm.rank], stream)
        mine = {"id": "r" * (9 - comm.rank), "kv": tw.take(cache, ids[comm.rank], axis)}
        if comm.rank == 0:
            comm.send(mine, 1, stream=stream)
            comm.isend(mine, 1, stream=stream).wait()
            continue
        expected = caches[1].copy()
        np.moveaxis(expected, axis, 0)[ids[1]] = np.moveaxis(caches[0], axis, 0)[ids[0]]
        assert comm.recv_into(mine, 0, stream=stream).value["id"] == "r" * 9
        assert gpu.holds(cache, expected)
        assert gpu.holds(comm.recv(0)["kv"], caches[0].take(ids[0], axis))


@both_libraries
@gpu_ranks(1, torch=True)
def test_strides_dtypes_and_indices_on_the_gpu(comm, library):
    gpu, indices = simulate(library), np.array([[3, 0], [-1, 2]])
    for dtype in "bool", "float16", "complex64", "complex128":
        values = (numbers(40) % 7).reshape(8, 5).astype(dtype)
        expected = np.zeros_like(values)
        source, out = gpu.holding(values), gpu.holding(expected.copy())
        taken = tw.take(gpu.view(source, lambda a: a.T), gpu.holding(indices), 1)
        assert same(comm.sendrecv(taken, 0, 0, device="cpu"), values.T.take(indices, 1))
        comm.send(taken, 0)
        comm.recv_into(tw.take(gpu.view(out, lambda a: a.T), [[0, 1], [5, 4]], 1), 0)
        expected[[0, 1, 5, 4]] = values[indices.ravel()]
        assert gpu.holds(out, expected)
    assert comm.sendrecv(tw.take(source, []), 0, 0).shape == (0, 5)
    with pytest.raises(ValueError, match="repeated"):
        comm.irecv_into(tw.take(out, [1, 1]), 0)


@gpu_ranks(1, torch=True)
def test_tensors_that_torchs_kernels_would_refuse(comm):
    import torch

    gpu, bits = simulate("torch"), np.arange(12, dtype="u1").reshape(4, 3)
    cache = gpu.holding(bits)
    floats = cache.view(torch.float8_e4m3fn)
    comm.send(tw.take(floats, [3, 2]), 0)
    comm.recv_into(tw.take(floats, [0, 1]), 0)
    assert gpu.holds(cache, bits[[3, 2, 2, 3]])
    values = (bits + 1j).astype("complex64")
    lazy = tw.take(gpu.holding(values).conj(), [2])
    assert same(comm.sendrecv(lazy, 0, 0, device="cpu"), values[[2]].conj())
    weight = gpu.holding(numbers(4)).requires_grad_()
    version = weight._version
    comm.send(torch.zeros(2), 0)
    comm.recv_into(tw.take(weight, [3, 0]), 0)
    assert gpu.holds(weight, numbers(4) * np.float32([0, 1, 1, 0])) and weight._version > version


@gpu_ranks(1)
def test_only_what_arrives_is_written(comm):
    gpu, values = simulate(), numbers(6)
    cache = gpu.holding(values)
    release = gpu.inner().hold()
    assert comm.irecv_into(tw.take(cache, [4, 1]), 0).cancel()
    release()
    lowlevel.set_fit(comm, lowlevel.Fit.AT_MOST, False)
    comm.send(np.zeros(1, "f4"), 0)
    comm.recv_into(tw.take(cache, [4, 1]), 0)
    assert gpu.holds(cache, values * np.float32([1, 1, 1, 1, 0, 1]))
    huge = gpu.view(cache, lambda a: np.broadcast_to(a[0], (2, 2**31)))
    with pytest.raises(ValueError, match="32 bits"):
        comm.send(tw.take(huge, [0]), 0)
    with pytest.raises(ValueError, match="overlap"):
        comm.recv_into(tw.take(gpu.view(huge, lambda a: a[:, :2]), [0]), 0)


@both_libraries
@gpu_ranks(2, torch=True)
def test_a_chain_of_collectives_gives_what_it_does_on_the_cpu(comm, library):
    gpu, on_cpu = simulate(library), numbers(36, comm.rank).reshape(3, 12)
    on_gpu = gpu.holding(on_cpu.copy())

    def chain(table):
        def at(*indices):
            return tw.take(table, indices, 1)

        requests = [
            comm.iall_reduce(at(7, 0, 3)),
            comm.iall_reduce(table),
            comm.ibroadcast_into(at(3, 4), 1),
            comm.iall_gather_into([at(1, 9), at(2, 8)], at(3, 5)),
            comm.ireduce_scatter_into(at(11), at(1, 2)),
        ]
        part = comm.reduce_scatter(at(11, 10))
        tw.wait_all(requests)
        with pytest.raises(ValueError, match="overlap"):
            comm.all_gather_into([at(1, 9), at(2, 9)], at(3, 5))
        return part

    assert gpu.holds(chain(on_gpu), chain(on_cpu)) and gpu.holds(on_gpu, on_cpu)
