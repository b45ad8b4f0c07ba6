"""For ranks on a real GPU. Nothing may touch CUDA before they are forked."""

import os

import torch
from support.ranks import ranks

MANY = 10_000_019  # As float32, more than the pinned pool.
LATE_CYCLES = 100_000_000  # Some 50 ms.


def on_gpus(size, paths=("shm",), **options):
    return ranks(size, paths=paths, forker="gpu_forker", **options)


def numbers(count, seed=0):
    """Whole numbers, so that sums are exact."""
    return torch.randint(1, 50, (count,), generator=torch.Generator().manual_seed(seed)).float()


def late(values, stream=None):
    """A CUDA tensor that holds `values` only once its stream has slept."""
    source = values.cuda()
    tensor = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LATE_CYCLES)
        tensor.copy_(source)
    source.record_stream(stream or torch.cuda.current_stream())
    return tensor


def holds(tensor, values):
    return tensor.is_cuda and torch.equal(tensor.cpu(), values)


def prepare_for_nccl(rank, size):
    """NCCL lets ranks share a GPU if it believes that they are on different hosts."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_DEBUG="WARN")
    if torch.cuda.device_count() >= size:
        torch.cuda.set_device(rank)
    else:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"


def join_torch(side, backend):
    import torch.distributed as dist

    import tensorwire.torch  # noqa: F401

    store = f"file://{side.folder}/torch"
    dist.init_process_group(backend, store, world_size=side.size, rank=side.rank)
    return dist
