"""The calls that workloads make, bound to each library's own with no wrapper in between."""

import importlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.suite.system import resident_bytes

Call = Callable[..., Any]


@dataclass(frozen=True)
class Joining:
    """What it took to join. The times are on the host's monotonic clock."""

    called: float
    returned: float
    resident_before: int


@dataclass(frozen=True)
class Library:
    """The calls that a library lacks are None."""

    rank: int
    size: int
    comm: Any
    barrier: Call
    send: Any = None
    recv_into: Any = None
    isend: Any = None
    irecv_into: Any = None
    wait_all: Any = None
    all_reduce: Any = None
    send_value: Any = None
    recv_value: Any = None
    broadcast_into: Any = None
    all_gather: Any = None
    reduce_scatter: Any = None
    all_to_all: Any = None
    output_first: bool = True  # in the arguments of the three above
    # `loan(count)` gives a new array, `give(x, peer)` hands it over and `take(peer)` gets it.
    loan: Any = None
    give: Any = None
    take: Any = None
    # A client's `ask(x)` returns the echo. The server's `answer(count)` serves so many.
    ask: Any = None
    answer: Any = None
    # A one-sided library must be told of the arrays, in the same order on both ranks.
    register: Call = field(default=lambda arrays: None)
    close: Call = field(default=lambda: None)
    joining: Joining | None = None


def tensorwire(_: Path, elastic: bool = False) -> Library:
    resident_before = resident_bytes()
    import tensorwire as tw

    called = time.monotonic()
    comm = tw.init(elastic=elastic)
    return Library(
        comm.rank,
        comm.size,
        comm,
        barrier=comm.barrier,
        send=comm.send,
        recv_into=comm.recv_into,
        isend=comm.isend,
        irecv_into=comm.irecv_into,
        wait_all=tw.wait_all,
        all_reduce=comm.all_reduce,
        send_value=comm.send,
        recv_value=comm.recv,
        broadcast_into=comm.broadcast_into,
        all_gather=comm.all_gather_into,
        reduce_scatter=comm.reduce_scatter_into,
        all_to_all=comm.all_to_all_into,
        loan=partial(tw.empty, dtype="f4"),
        give=partial(comm.send, copy=False),
        take=comm.recv,
        close=comm.close,
        joining=Joining(called, time.monotonic(), resident_before),
    )


def mpi(_: Path) -> Library:
    from mpi4py import MPI
    from mpi4py.util import pkl5

    comm = MPI.COMM_WORLD
    pickling = pkl5.Intracomm(comm)
    return Library(
        comm.rank,
        comm.size,
        comm,
        barrier=comm.Barrier,
        send=comm.Send,
        recv_into=comm.Recv,
        isend=comm.Isend,
        irecv_into=comm.Irecv,
        wait_all=MPI.Request.Waitall,
        all_reduce=partial(comm.Allreduce, MPI.IN_PLACE),
        send_value=pickling.send,
        recv_value=partial(pickling.recv, None),
        broadcast_into=comm.Bcast,
        all_gather=comm.Allgather,
        reduce_scatter=comm.Reduce_scatter_block,
        all_to_all=comm.Alltoall,
        output_first=False,
    )


def torch_distributed(backend: str, folder: Path) -> Library:
    import torch.distributed as dist

    if backend == "tensorwire":
        import tensorwire.torch  # noqa: F401

    def receive_object(source: int) -> object:
        box = [None]
        dist.recv_object_list(box, source)
        return box[0]

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=size)
    return Library(
        rank,
        size,
        dist.group.WORLD,
        barrier=dist.barrier,
        send=dist.send,
        recv_into=dist.recv,
        isend=dist.isend,
        irecv_into=dist.irecv,
        wait_all=lambda works: [work.wait() for work in works],
        all_reduce=dist.all_reduce,
        send_value=lambda value, destination: dist.send_object_list([value], destination),
        recv_value=receive_object,
        broadcast_into=dist.broadcast,
        # Older versions of torch have only the names that newer ones deprecate.
        all_gather=getattr(dist, "all_gather_single", dist.all_gather_into_tensor),
        reduce_scatter=getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
        all_to_all=dist.all_to_all_single,
        close=dist.destroy_process_group,
    )


def pygloo(name: str, folder: Path) -> Library:
    module = importlib.import_module(name)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    context, tcp = module.rendezvous.Context(rank, size), module.transport.tcp
    device = tcp.CreateDevice(tcp.attr("localhost"))
    context.connectFullMesh(module.rendezvous.FileStore(str(folder)), device)
    return Library(rank, size, (module, context), barrier=partial(module.barrier, context))


JOIN: dict[str, Callable[[Path], Library]] = {
    "tensorwire": tensorwire,
    "tensorwire-elastic": partial(tensorwire, elastic=True),
    "mpi": mpi,
    "torch-tensorwire": partial(torch_distributed, "tensorwire"),
    "torch-gloo": partial(torch_distributed, "gloo"),
    "pygloo": partial(pygloo, "pygloo"),
    "compat-pygloo": partial(pygloo, "tensorwire.compat.pygloo"),
    "none": lambda _: Library(0, 1, None, barrier=lambda: None),
}
