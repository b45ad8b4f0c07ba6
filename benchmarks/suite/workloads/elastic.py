"""Regrouping. Jobs that lose or gain ranks are forked, since the suite's own must stay whole."""

import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait

import numpy as np

import tensorwire as tw
from benchmarks.suite.trial import Trial, mean_seconds, require

_FORK = multiprocessing.get_context("fork")
_REPEATS_IN_CROWD = 20


def idle(trial: Trial, call: str) -> float:
    comm = trial.library.comm
    seconds = trial.time(getattr(comm, call))
    require(comm.regroup() is comm)
    return seconds


def idle_in_crowd(trial: Trial) -> float:
    """One regroup that changes nothing, among `size` ranks."""
    seconds = _FORK.RawArray("d", trial.size)

    def be_member(rank: int, store: str) -> None:
        with tw.init(rank, trial.size, store, elastic=True) as comm:
            require(comm.regroup() is comm)
            comm.barrier()
            seconds[rank] = mean_seconds(comm.regroup, _REPEATS_IN_CROWD)
            _count_members(comm, trial.size)

    _run_forked(trial.size, be_member)
    return float(max(seconds))


def recovery(trial: Trial, victim: str) -> float:
    """From killing one of `size` ranks until all the rest have all-reduced without it."""
    doomed = {"rank 0": 0, "a middle rank": trial.size // 2, "the last rank": trial.size - 1}[
        victim
    ]
    times = _FORK.RawArray("d", trial.size)

    def be_member(rank: int, store: str) -> None:
        with tw.init(rank, trial.size, store, elastic=True) as comm:
            _count_members(comm, trial.size)
            comm.barrier()
            if rank == doomed:
                time.sleep(random.uniform(0.01, 0.06))
                times[rank] = time.monotonic()
                os.kill(os.getpid(), signal.SIGKILL)
            with suppress(tw.PeerLostError):
                _count_members(comm, trial.size)
            comm = comm.regroup()
            _count_members(comm, trial.size - 1)
            times[rank] = time.monotonic()
            comm.barrier()  # An exit would take a core from those that are still timed.

    _run_forked(trial.size, be_member, killed=doomed)
    return float(max(times) - times[doomed])


def growth(trial: Trial) -> float:
    """From the first newcomer's `tw.join` until a job of one has `size` ranks, on all of them."""
    began, ended = _FORK.RawArray("d", trial.size), _FORK.RawArray("d", trial.size)
    all_forked = _FORK.Barrier(trial.size)

    def be_member(index: int, store: str) -> None:
        founded = tw.init(0, 1, store, elastic=True) if index == 0 else None
        all_forked.wait()
        began[index] = time.monotonic()
        with founded or tw.join(store) as comm:
            while (comm := comm.regroup()).size < trial.size:
                time.sleep(0.001)  # Stands for a step of work, which would release the GIL.
            ended[index] = time.monotonic()
            _count_members(comm, trial.size)

    _run_forked(trial.size, be_member)
    return float(max(ended) - min(began[1:]))


def _count_members(comm: tw.Communicator, expected: int) -> None:
    require(comm.all_reduce(np.ones(1, np.float32))[0] == expected)


def _run_forked(size: int, be_member: Callable[[int, str], None], killed: int = -1) -> None:
    """The first process that fails ends them all, since the others might wait for it."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        running = {}
        for index in range(size):
            process = _FORK.Process(target=be_member, args=(index, f"file://{folder}"))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            running[process.sentinel] = process, -signal.SIGKILL if index == killed else 0
        while running:
            process, expected = running.pop(wait(running)[0])
            process.join()
            if process.exitcode != expected:
                raise RuntimeError(f"a forked rank ended with the status {process.exitcode}")
