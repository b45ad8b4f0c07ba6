"""Runs functions as the ranks of a job, forked from a process that has done the slow imports."""

import faulthandler
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

DEADLINE = 120


@dataclass
class Place:
    """What a rank knows. `meet()` is a barrier that does not go through the code under test."""

    rank: int
    size: int
    folder: Path
    meet: object
    kept: list = field(default_factory=list)
    """What is put here is never freed, since the rank ends without finalizing."""


class Forker:
    def __init__(self, *modules):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "support.forker", str(theirs.fileno()), "pytest", *modules],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def run(self, size, fn, *args, env=None, killed=()):
        """Return each rank's `fn(place, *args)`. The ranks in `killed` must die of SIGKILL."""
        for function in (fn, *filter(callable, args)):
            cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        self._connection.send((size, cloudpickle.dumps((fn, args)), env or {}, killed))
        failure, results = self._connection.recv()
        assert not failure, failure
        return [result and cloudpickle.loads(result) for result in results]


def interrupt_when_blocked():
    """Act as Ctrl-C does, once this thread has stayed in one native call for a while."""
    seen = []

    def look(number, frame):
        seen.append((frame, frame.f_lasti))
        if seen[-3:] == seen[-1:] * 3:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)


def _be_rank(place, job, env, report):
    os.environ.update(env)
    faulthandler.enable()
    faulthandler.dump_traceback_later(DEADLINE - 5)
    try:
        fn, args = cloudpickle.loads(job)
        report.send((None, cloudpickle.dumps(fn(place, *args))))
    except BaseException:
        report.send((f"rank {place.rank}: {traceback.format_exc()}", None))


def _run_job(folder, size, job, env, killed):
    context = multiprocessing.get_context("fork")
    meet = context.Barrier(size).wait
    ranks, reports = [], {}
    for rank in range(size):
        ours, theirs = context.Pipe(duplex=False)
        place = Place(rank, size, folder, meet)
        ranks.append(context.Process(target=_be_rank, args=(place, job, env, theirs)))
        ranks[-1].start()
        theirs.close()
        reports[ours] = rank
    deadline = time.monotonic() + DEADLINE
    failure, results = _collect(reports, deadline, killed)
    for rank, process in enumerate(ranks):
        if not failure:
            process.join(max(0, deadline - time.monotonic()))
            if process.exitcode != (-signal.SIGKILL if rank in killed else 0):
                failure = f"rank {rank} ended with {process.exitcode}"
        process.kill()
        process.join()
    return failure, results


def _collect(reports, deadline, killed):
    results, failures = [None] * len(reports), []
    while reports and (ready := wait(reports, max(0, deadline - time.monotonic()))):
        for report in ready:
            rank = reports.pop(report)
            try:
                failure, results[rank] = report.recv()
            except EOFError:
                failure = None if rank in killed else f"rank {rank} died"
            if failure:
                failures.append(failure)
                # The first to report may only be a victim of the rank that is about to.
                deadline = min(deadline, time.monotonic() + 1)
    if reports and not failures:
        failures.append(f"ranks {sorted(reports.values())} hung")
    return "\n".join(failures), results


def _serve(connection):
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        with tempfile.TemporaryDirectory() as folder:
            connection.send(_run_job(Path(folder), *job))


if __name__ == "__main__":
    for module in sys.argv[2:]:
        importlib.import_module(module)
    _serve(Connection(int(sys.argv[1])))
