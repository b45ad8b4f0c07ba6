"""Tensors on a GPU. One GPU is enough: NCCL then runs with one rank, which sends to itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import tensorwire as tw
from benchmarks.suite.libraries import torch_distributed
from benchmarks.suite.trial import Trial, lasting, mean_seconds, verify
from tensorwire.cuda import NcclCommunicator


@lasting
def _gpus(comm: tw.Communicator, folder: Path) -> Iterator[int]:
    """Gives each rank a GPU, and gloo beside tensorwire, so that the two share a CUDA context."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    gpus = min(torch.cuda.device_count(), 2)
    torch.cuda.set_device(comm.rank % gpus)
    if comm.rank == 0:
        print(f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    with closing(torch_distributed("gloo", folder)):
        yield gpus
        comm.barrier()


def _time(comm: tw.Communicator, step: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    comm.barrier()
    return mean_seconds(step, repeats, finish=torch.cuda.synchronize)


def staged(trial: Trial, call: str) -> float:
    """Half a round trip that ends in `"recv_into"` or `"recv"`, or else goes through `"gloo"`."""
    comm, peer, host = trial.library.comm, trial.peer, trial.array(trial.library.rank, "torch")
    _gpus(comm, trial.folder)
    x = torch.empty(host.shape, dtype=host.dtype, device="cuda").copy_(host)
    send, receive = {
        "recv_into": (lambda: comm.send(x, peer), lambda: comm.recv_into(x, peer)),
        "recv": (lambda: comm.send(x, peer), lambda: comm.recv(peer)),
        "gloo": (lambda: dist.send(x.cpu(), peer), lambda: (dist.recv(host, peer), x.copy_(host))),
    }[call]
    first, second = (send, receive) if trial.leads else (receive, send)
    arrived, _ = first(), second()
    verify([(arrived if call == "recv" and not trial.leads else x).cpu()], 0)
    del arrived, _
    return _time(comm, lambda: (first(), second()), 3 if trial.size > 1 << 20 else 30) / 2


@lasting
def _communicators(world: tw.Communicator, gpus: int) -> Iterator[tuple[Any, Any, Any]]:
    from cupy.cuda import nccl as binding

    comm = world.group(range(gpus))
    unique_id = comm.broadcast(binding.get_unique_id() if comm.rank == 0 else None)
    theirs = binding.NcclCommunicator(comm.size, unique_id, comm.rank)
    with NcclCommunicator(comm) as ours:
        yield comm, ours, theirs
    theirs.destroy()


def nccl(trial: Trial, call: str, raw: bool = False) -> float:
    """A `"send and recv"` or an `"all_gather"`, through our class or through CuPy's `raw` one."""
    import cupy
    from cupy.cuda import nccl as binding

    gpus = _gpus(trial.library.comm, trial.folder)
    if trial.library.rank >= gpus:
        return 0.0
    comm, ours, theirs = _communicators(trial.library.comm, gpus)
    other, kind, gathers = gpus - 1 - comm.rank, binding.NCCL_FLOAT32, call == "all_gather"
    x, parts = cupy.asarray(trial.array(0)), gpus if gathers else 1
    out = cupy.empty((parts * x.size,), x.dtype)

    def our_exchange() -> None:
        with ours.group():
            ours.send(x, other)
            ours.recv(out, other)

    def their_exchange() -> None:
        stream = cupy.cuda.get_current_stream().ptr
        binding.groupStart()
        theirs.send(x.data.ptr, x.size, kind, other, stream)
        theirs.recv(out.data.ptr, x.size, kind, other, stream)
        binding.groupEnd()

    def their_gather() -> None:
        stream = cupy.cuda.get_current_stream().ptr
        theirs.allGather(x.data.ptr, out.data.ptr, x.size, kind, stream)

    if gathers:
        seconds = _time(comm, their_gather if raw else lambda: ours.all_gather(out, x), 50)
    else:
        seconds = _time(comm, their_exchange if raw else our_exchange, 50)
    verify(list(cupy.asnumpy(out).reshape(parts, -1)), 0)
    return seconds
