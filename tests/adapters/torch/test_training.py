"""Torch's parallel training, run on this backend and on gloo, with the same results."""

import threading
import time

import pytest

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn
DDP = nn.parallel.DistributedDataParallel


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 150), nn.Tanh(), nn.Linear(150, 150), nn.Linear(150, 8))


def batches(seed, count=3):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(count, 2, 12, 8, generator=random)


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return optimizer


def weights(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p.data for p in model.parameters()]


def ddp(place):
    model = DDP(new_model(place.rank), bucket_cap_mb=0.01, find_unused_parameters=True)
    train(model, batches(place.rank))
    return weights(model)


def ddp_with_uneven_inputs(place):
    model = DDP(new_model())
    with model.join():
        train(model, batches(place.rank, 2 + place.rank))
    return weights(model)


def ddp_with_power_sgd(place):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    model = DDP(new_model())
    model.register_comm_hook(hooks.PowerSGDState(None, 2, 2), hooks.powerSGD_hook)
    train(model, batches(place.rank, 4))
    return weights(model)


def ddp_with_zero(place):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(new_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    train(model, batches(place.rank), optimizer).consolidate_state_dict()
    return weights(model)


def ddp_with_sparse_gradients(place):
    torch.manual_seed(0)
    model = DDP(nn.Embedding(10, 8, sparse=True))
    train(model, [(torch.arange(12) % (5 + place.rank), y) for _, y in batches(place.rank)])
    return weights(model)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(place):
    train(model := sharded(new_model()), batches(place.rank))
    return weights(model)


def pipeline(place, schedule_name):
    from torch.distributed import pipelining

    torch.manual_seed(place.rank)
    part = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    stage = pipelining.PipelineStage(part, place.rank, place.size, torch.device("cpu"))
    schedule = getattr(pipelining, schedule_name)(stage, 4, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    for x, y in batches(0):
        optimizer.zero_grad()
        schedule.step(x) if place.rank == 0 else schedule.step(target=y)
        optimizer.step()
    return weights(part)


def checkpoint(place, save_name):
    from torch.distributed import checkpoint

    train(model := sharded(new_model()), batches(place.rank))
    saving = getattr(checkpoint, save_name)(
        model.state_dict(), checkpoint_id=place.folder / "saved"
    )
    if save_name == "async_save":
        saving.result()
    restored = sharded(new_model(seed=1))
    checkpoint.load(restored.state_dict(), checkpoint_id=place.folder / "saved")
    torch.testing.assert_close(weights(restored), weights(model), rtol=0, atol=0)
    return weights(restored)


PROGRAMS = [
    (ddp,),
    (ddp_with_uneven_inputs,),
    (ddp_with_power_sgd,),
    (ddp_with_zero,),
    (ddp_with_sparse_gradients,),
    (fsdp2,),
    (pipeline, "ScheduleGPipe"),
    (pipeline, "Schedule1F1B"),
    (checkpoint, "save"),
    (checkpoint, "async_save"),
]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda p: "-".join([p[0].__name__, *p[1:]]))
def test_results_equal_gloos(run_dist, program, size):
    if program[0] is pipeline and torch.__version__.startswith("2.9."):
        pytest.skip("torch 2.9's stages send an int64 into a float32, which aborts gloo too")
    # A sum of three terms depends on their order, in the last bit.
    exact = {"rtol": 0, "atol": 0} if size == 2 else {}
    torch.testing.assert_close(
        run_dist(size, *program), run_dist(size, *program, backend="gloo"), **exact
    )


def test_a_last_async_save_is_completed_by_the_exit(dist_forker, tmp_path):
    from torch.distributed import checkpoint

    def save(place):
        from torch.distributed import checkpoint

        class LateWriter(checkpoint.FileSystemWriter):
            def write_data(self, *args):
                while not threading._SHUTTING_DOWN:
                    time.sleep(0.01)
                return super().write_data(*args)

        store = f"file://{place.folder}/store"
        torch.distributed.init_process_group("tensorwire", store, world_size=2, rank=place.rank)
        state = {f"of {place.rank}": torch.full([4], place.rank + 1)}
        checkpoint.async_save(state, storage_writer=LateWriter(tmp_path))

    dist_forker.run(2, save)
    saved = checkpoint.FileSystemReader(tmp_path).read_metadata()
    assert saved.state_dict_metadata.keys() == {"of 0", "of 1"}


def test_ddp_raises_when_a_rank_leaves(run_dist):
    def check(place):
        model = DDP(new_model())
        loss = model(torch.ones(8)).sum()
        if place.rank == 0:
            with pytest.raises(RuntimeError, match="rank 1"):
                loss.backward()

    run_dist(2, check)
