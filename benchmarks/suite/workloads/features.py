"""Ways of sending and receiving that only tensorwire's own interface has."""

import math
import mmap
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

import tensorwire as tw
from benchmarks.suite.trial import Trial, fill, lasting, require, verify

PATIENCE_SECONDS = 2.0
MOST_STRIPES = 4


def hand_off(trial: Trial) -> float:
    """Half a round trip of pages that are given away. Each holder changes both ends."""
    comm, peer, hops = trial.library.comm, trial.peer, 0
    x = fill(tw.empty(trial.size // 4, "f4"), 0) if trial.leads else None

    def round_trip() -> None:
        nonlocal x, hops
        if trial.leads:
            comm.send(x, peer, copy=False)
        x = comm.recv(peer)
        x[0] += 1
        x[-1] += 1
        hops += 2
        if not trial.leads:
            comm.send(x, peer, copy=False)

    seconds = trial.time(round_trip)
    if x is not None and trial.leads:
        x[0] -= hops
        x[-1] -= hops
        require(x.size == trial.size // 4)
        verify([x], 0)
    return seconds / 2


def stream(trial: Trial, allocating: bool) -> float:
    """One message of a steady one-way stream. An allocating receiver keeps `buffers` alive."""
    comm, xs = trial.library.comm, trial.arrays(trial.library.rank)

    def send() -> None:
        for x in xs:
            comm.send(x, 1)

    def receive_into() -> None:
        for x in xs:
            comm.recv_into(x, 0)

    def receive() -> None:
        for index in range(len(xs)):
            xs[index] = comm.recv(0)

    step = send if trial.leads else receive if allocating else receive_into
    for _ in range(2):  # An array is freed only after its successor has been allocated.
        step()
    seconds = trial.time(step)
    verify(xs, 0)
    return seconds / len(xs)


def _strided_view(count: int, layout: str) -> Any:
    rows = math.isqrt(count)
    columns = count // rows
    if layout == "transposed":
        return fill(np.empty((columns, rows), np.float32), 0).T
    whole = fill(np.empty((rows, 2 * columns), np.float32), 0)
    return whole[:, ::2] if layout == "alternate" else whole[:, :columns]


def strided(trial: Trial, layout: str, by_hand: bool) -> float:
    """Sending a view, until the receiver confirms it. `by_hand` makes it contiguous first."""
    comm = trial.library.comm
    views = [_strided_view(trial.size // 4, layout) for _ in range(trial.buffers)]
    out = np.zeros(views[0].shape, np.float32)

    def send() -> None:
        for view in views:
            comm.send(np.ascontiguousarray(view) if by_hand else view, 1)
            comm.recv(1)

    def receive() -> None:
        for _ in views:
            comm.recv_into(out, 0)
            comm.send(None, 0)

    seconds = trial.time(send if trial.leads else receive)
    require(trial.leads or np.array_equal(out, views[0]))
    return seconds / len(views)


def backlog(trial: Trial, of: str, count: int | None = None) -> float:
    """One message among `count` with distinct tags, which are matched in a shuffled order.

    What piles up first is either `"receives"` that are posted or `"messages"` that are unmatched.
    """
    comm, count = trial.library.comm, count or trial.size
    tags = list(range(1, count + 1))
    shuffled = random.Random(0).sample(tags, count)

    def send() -> None:
        if of == "receives":
            comm.recv(1)
        requests = [comm.isend(tag, 1, tag) for tag in shuffled]
        if of == "messages":
            comm.send(None, 1)
        tw.wait_all(requests)
        comm.recv(1)

    def receive() -> None:
        if of == "receives":
            requests = [comm.irecv(0, tag) for tag in tags]
            comm.send(None, 0)
            require(tw.wait_all(requests) == tags)
        else:
            comm.recv(0)
            require([comm.recv(0, tag) for tag in tags] == tags)
        comm.send(None, 0)

    return trial.time(send if trial.leads else receive) / count


def behind_large(trial: Trial, measured: str) -> float:
    """The `"small"` round trip that starts once a `"large"` message has begun to arrive."""
    comm, x = trial.library.comm, trial.array(1 + trial.library.rank)
    if trial.leads:
        comm.recv(1)
        large = comm.isend(x, 1, 1)
        comm.send(comm.recv(1, 2), 1, 2)
        large.wait()
        return 0.0
    samples = x[:: max(1, x.size // 64)]
    untouched = samples.copy()
    large = comm.irecv_into(x, 0, 1)
    began = time.perf_counter()
    comm.send(None, 0)
    while np.array_equal(samples, untouched):
        time.sleep(1e-4)
    asked = time.perf_counter()
    require(comm.sendrecv("small", 0, 0, 2) == "small")
    seconds = {"small": time.perf_counter() - asked}
    large.wait()
    seconds["large"] = time.perf_counter() - began
    verify([x], 1)
    return seconds[measured]


def overlap(trial: Trial, computing: bool) -> float:
    """Seconds until an `isend` arrives, while its sender either waits for it or runs Python.

    The sender learns of the arrival from a mapped byte, so it never lets go of the GIL. It gives
    up after `PATIENCE_SECONDS`.
    """
    comm, x = trial.library.comm, trial.array(trial.library.rank)
    with open(trial.folder / "arrived", "a+b") as file:
        file.truncate(1)
        arrived = mmap.mmap(file.fileno(), 1)
    with arrived:
        arrived[0] = False
        comm.barrier()
        began = time.perf_counter()
        if trial.leads:
            request = comm.isend(x, 1)
            while computing and not arrived[0] and time.perf_counter() < began + PATIENCE_SECONDS:
                pass
            request.wait()
            return 0.0
        comm.recv_into(x, 0)
        seconds = time.perf_counter() - began
        arrived[0] = True
    verify([x], 0)
    return seconds


@lasting
def _stripes() -> Iterator[tuple[list[tw.Communicator], ThreadPoolExecutor]]:
    with ExitStack() as stack:
        joined = (tw.init(name=f"stripe {index}", transport="tcp") for index in range(MOST_STRIPES))
        comms = [stack.enter_context(comm) for comm in joined]
        yield comms, stack.enter_context(ThreadPoolExecutor(MOST_STRIPES))


def striped(trial: Trial, connections: int) -> float:
    """One array in stripes. Each has a communicator and a thread, the best case for striping."""
    (comms, threads), x = _stripes(), trial.array(trial.library.rank)

    def move(comm: tw.Communicator, stripe: Any) -> None:
        (comm.send if trial.leads else comm.recv_into)(stripe, trial.peer)

    comms[0].barrier()
    began = time.perf_counter()
    list(threads.map(move, comms, np.array_split(x, connections)))
    comms[0].barrier()
    seconds = time.perf_counter() - began
    verify([x], 0)
    return seconds
