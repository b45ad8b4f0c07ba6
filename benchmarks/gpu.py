"""Staged sends against `.cpu()` and gloo, and our NCCL calls against CuPy's own.

    tensorwire run -n 2 benchmarks/gpu.py

One GPU is enough. NCCL then runs with one rank, which sends to itself.
"""

import importlib.util
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import tensorwire as tw
from tensorwire.cuda import NcclCommunicator

KIB, MIB = 1 << 10, 1 << 20
ROUNDS = 7
STAGED_TARGET, NCCL_TARGET = 3.0, 1.05


def medians(comm, calls, repeats):
    """The seconds that each call takes. They take turns, after a round to warm up."""
    times = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            comm.barrier()
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
            taken.append((time.perf_counter() - began) / repeats)
    return [statistics.median(taken[1:]) for taken in times]


def report(comm, name, nbytes, ours, theirs, verdict):
    if comm.rank == 0:
        size = f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
        print(f"{name:<22}{size:>8}{ours * 1e6:12.1f} µs{theirs * 1e6:12.1f} µs  {verdict}")


def staged(comm, nbytes):
    """Half a round trip, from one GPU tensor into another."""
    other = 1 - comm.rank
    x = torch.full((nbytes // 4,), float(comm.rank), device="cuda")
    host = torch.empty(nbytes // 4)

    def round_trip(send, receive):
        first, second = (send, receive) if comm.rank == 0 else (receive, send)
        return lambda: (first(), second())

    def gloo_receive():
        dist.recv(host, other)
        x.copy_(host)

    calls = [
        round_trip(lambda: comm.send(x, other), lambda: comm.recv_into(x, other)),
        round_trip(lambda: comm.send(x, other), lambda: comm.recv(other)),
        round_trip(lambda: dist.send(x.cpu(), other), gloo_receive),
    ]
    calls[0]()
    assert not x.any(), "rank 0's tensor did not arrive"
    into, allocating, gloo = (one / 2 for one in medians(comm, calls, 3 if nbytes > MIB else 30))
    for name, ours in ("send, recv_into", into), ("send, recv", allocating):
        verdict = f"{gloo / ours:.2f} times as fast"
        if nbytes == 64 * MIB:
            verdict += f" (target {STAGED_TARGET:g}: {met(gloo / ours >= STAGED_TARGET)})"
        report(comm, name, nbytes, ours, gloo, verdict)


def met(condition):
    return "met" if condition else "MISSED"


def through_nccl(comm):
    import cupy
    from cupy.cuda import nccl as binding

    unique_id = comm.broadcast(binding.get_unique_id() if comm.rank == 0 else None)
    theirs = binding.NcclCommunicator(comm.size, unique_id, comm.rank)
    with NcclCommunicator(comm) as ours:
        for nbytes in 4 * KIB, MIB, 64 * MIB, 256 * MIB:
            x = cupy.ones(nbytes // 4, "float32")
            for name, calls in nccl_calls(cupy, binding, ours, theirs, x).items():
                mine, raw = medians(comm, calls, 50)
                verdict = f"{mine / raw:.2f} of the time"
                verdict += f" (target {NCCL_TARGET:g}: {met(mine / raw <= NCCL_TARGET)})"
                report(comm, name, nbytes, mine, raw, verdict)
    theirs.destroy()


def nccl_calls(cupy, binding, ours, theirs, x):
    other, kind = ours.size - 1 - ours.rank, binding.NCCL_FLOAT32
    out, gathered = cupy.empty_like(x), cupy.empty(ours.size * x.size, x.dtype)

    def our_exchange():
        with ours.group():
            ours.send(x, other)
            ours.recv(out, other)

    def their_exchange():
        stream = cupy.cuda.get_current_stream().ptr
        binding.groupStart()
        theirs.send(x.data.ptr, x.size, kind, other, stream)
        theirs.recv(out.data.ptr, x.size, kind, other, stream)
        binding.groupEnd()

    def their_gather():
        stream = cupy.cuda.get_current_stream().ptr
        theirs.allGather(x.data.ptr, gathered.data.ptr, x.size, kind, stream)

    return {
        "NCCL send and recv": (our_exchange, their_exchange),
        "NCCL all_gather": (lambda: ours.all_gather(gathered, x), their_gather),
    }


def main(comm):
    say = print if comm.rank == 0 else lambda _: None
    if not torch.cuda.is_available():
        return say("The GPU benchmark is skipped: torch finds no CUDA GPU.")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    gpus = min(torch.cuda.device_count(), 2)
    torch.cuda.set_device(comm.rank % gpus)
    say(f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    say(f"{'':<30}{'tensorwire':>15}{'gloo or CuPy':>15}")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{comm.broadcast(folder)}/store"
        dist.init_process_group("gloo", store, world_size=2, rank=comm.rank)
        for nbytes in 4 * KIB, MIB, 64 * MIB:
            staged(comm, nbytes)
        comm.barrier()
        dist.destroy_process_group()
        comm.barrier()
    if importlib.util.find_spec("cupy") is None:
        return say("NCCL is skipped: CuPy is not installed.")
    if comm.rank < gpus:
        through_nccl(comm.group(range(gpus)))
    comm.barrier()


if __name__ == "__main__":
    with tw.init(timeout=60) as world:
        if world.size != 2:
            raise SystemExit("run it as: tensorwire run -n 2 benchmarks/gpu.py")
        main(world)
