"""A server's requests, and what its clients cost it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil

from benchmarks.suite import system
from benchmarks.suite.trial import Trial, lasting, mean_seconds, require, verify

IDLE_CLIENTS = 1000
SETTLING_SECONDS = 3.0


def requests(trial: Trial) -> float:
    """The time for one request and its echo, while all clients ask as fast as they are answered."""
    library, clients = trial.library, trial.library.size - 1
    x = answer = trial.array(library.rank)

    def ask() -> None:
        nonlocal answer
        answer = library.ask(x)

    for repeats in (trial.repeats // 5 + 1, trial.repeats):
        library.barrier()
        began = time.perf_counter()
        library.answer(clients * repeats) if trial.leads else mean_seconds(ask, repeats)
        # Until the last client is done, and so from before the first began.
        library.barrier()
        trial.step_seconds = (time.perf_counter() - began) / repeats
    require(trial.leads or answer is not x)
    verify([answer], library.rank)
    return trial.step_seconds / clients


def _end_of(comm: Any) -> Any:
    """Rank 0's server, and for the others its address."""
    import tensorwire as tw

    if comm.rank > 0:
        return comm.broadcast()
    server = tw.listen("tcp://127.0.0.1:0")
    comm.broadcast(server.address)
    return server


def _visit(comm: Any, end: Any, count: int, x: Any, staying: ExitStack | None = None) -> None:
    """The last rank connects `count` times, and each client has one request answered."""
    import tensorwire as tw

    for _ in range(count):
        if comm.rank == 0:
            value, status = end.recv_from()
            end.send(value, status.source)
        elif comm.rank == comm.size - 1:
            client = tw.connect(end)
            require(np.array_equal(client.sendrecv(x, 0, 0), x))
            staying.enter_context(client) if staying else client.close()
    comm.barrier()


@lasting
def _crowded_pair(comm: Any) -> Iterator[Any]:
    """The server, and its client at rank 1. Rank 2 holds the idle ones."""
    import tensorwire as tw

    with ExitStack() as stack:
        end = _end_of(comm)
        if comm.rank < 2:
            end = stack.enter_context(tw.connect(end) if comm.rank else end)
        comm.barrier()
        _visit(comm, end, IDLE_CLIENTS, np.ones(1), stack)
        yield end


def round_trip_in_crowd(trial: Trial, served: bool) -> float:
    """Between ranks 0 and 1: as server and client beside the idle ones, or in their job."""
    comm = trial.library.comm
    star = _crowded_pair(comm)
    end = star if served else _pair_of(comm)
    x = answer = trial.array(1)

    def step() -> None:
        nonlocal answer
        if comm.rank == 0:
            answer, status = end.recv_from()
            end.isend(answer, status.source)
        elif comm.rank == 1:
            answer = end.sendrecv(x, 0, 0)

    trial.time(step)
    verify([answer], 1)
    return trial.step_seconds


@lasting
def _pair_of(comm: Any) -> Iterator[Any]:
    """A job of just ranks 0 and 1."""
    import tensorwire as tw

    with tw.init(comm.rank, 2, name="pair") if comm.rank < 2 else ExitStack() as pair:
        yield pair


def idle_client_memory(trial: Trial) -> float:
    """What each of many adds to the server, once it has had a request of this size answered."""
    comm, process, x = trial.library.comm, psutil.Process(), trial.array(0)
    end = _end_of(comm)
    _visit(comm, end, 1, x)
    before, threads = system.resident_bytes(), process.num_threads()
    with ExitStack() as staying:
        _visit(comm, end, IDLE_CLIENTS, x, staying)
        time.sleep(SETTLING_SECONDS)
        added = system.resident_bytes() - before
        require(not trial.leads or process.num_threads() == threads)
        comm.barrier()
    return added / IDLE_CLIENTS if trial.leads else 0.0


def growth_by_churn(trial: Trial) -> float:
    """What `size` connections in turn add to the server, after a twentieth as many."""
    comm, process, x = trial.library.comm, psutil.Process(), np.ones(256, np.float32)
    end, samples = _end_of(comm), []
    for count in (trial.size // 20, trial.size):
        _visit(comm, end, count, x)
        time.sleep(SETTLING_SECONDS)
        samples.append((system.resident_bytes(), process.num_fds()))
        comm.barrier()  # Or the next client would be counted.
    (memory_before, descriptors_before), (memory, descriptors) = samples
    require(not trial.leads or descriptors == descriptors_before)
    return max(memory - memory_before, 0) if trial.leads else 0.0
