"""docs/guides/gpu.md, on the simulated GPU."""

import numpy as np
from support.simulator.nccl import State
from support.staging import FEW, both_libraries, gpu_ranks, numbers, simulate

import tensorwire as tw


@both_libraries
@gpu_ranks(2, torch=True)
def test_a_gpu_array_lands_on_the_gpu_that_is_named(comm, library, snippets):
    gpu, [code] = simulate(library), snippets
    exec(code, names := {"comm": comm, "acts": gpu.holding(numbers(FEW, comm.rank))})
    if comm.rank == 1:
        batch = names["batch"]
        assert batch["step"] == 7
        assert gpu.holds(batch["acts"], numbers(FEW)) and gpu.index(batch["acts"]) == 1


@both_libraries
@gpu_ranks(2, torch=True)
def test_a_send_is_started_ahead_of_its_stream(comm, library, snippets):
    gpu, [code] = simulate(library), snippets
    if comm.rank == 0:
        start, finish = code.splitlines()
        stream = gpu.stream()
        release = gpu.inner(stream).hold()
        names = {"comm": comm, "acts": gpu.holding(numbers(FEW), stream), "stream": stream}
        exec(start, names)
        assert not names["request"].done()
        release()
        exec(finish, names)
    else:
        assert gpu.holds(comm.recv(0), numbers(FEW))


@both_libraries
@gpu_ranks(2, torch=True)
def test_blocks_of_a_gpu_cache_move_to_free_places(comm, library, snippets):
    gpu, [code] = simulate(library), snippets
    caches = [numbers(60, rank).reshape(2, 6, 5) for rank in range(2)]
    cache = gpu.holding(caches[comm.rank].copy())
    exec(code, {"tw": tw, "comm": comm, "cache": cache})
    caches[1][:, [0, 2]] = caches[0][:, [4, 1]]
    assert gpu.holds(cache, caches[comm.rank])


@gpu_ranks(3)
def test_nccl_passes_round_a_ring_and_averages(comm, snippets):
    State.folder = comm.side.folder
    gpu, [code] = simulate(), snippets
    stream, terms = gpu.stream(), [3 * numbers(FEW, rank) for rank in range(3)]
    names = {
        "comm": comm,
        "stream": stream,
        "acts": gpu.holding(terms[comm.rank], stream),
        "incoming": gpu.holding(np.zeros(FEW, "float32"), stream),
        "grads": gpu.holding(terms[comm.rank]),
    }
    exec(code, names)
    assert gpu.holds(names["incoming"], terms[comm.rank - 1])
    assert gpu.holds(names["grads"], sum(terms) / 3)


@gpu_ranks(4, torch=True, joins=False)
def test_torch_communicator_numbers_ranks_by_stage(side, snippets):
    import torch.distributed as dist

    import tensorwire.torch  # noqa: F401

    gpu, [code] = simulate("torch"), snippets
    store = f"file://{side.folder}/torch"
    dist.init_process_group("tensorwire", store, world_size=side.size, rank=side.rank)
    acts = gpu.holding(numbers(FEW, side.rank))
    gpu.inner().synchronize()
    exec(code, {"acts": acts})
    assert gpu.holds(acts, numbers(FEW, 3 if side.rank == 0 else side.rank))
    side.meet()
    dist.destroy_process_group()
