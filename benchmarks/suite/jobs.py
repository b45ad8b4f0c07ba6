"""Running jobs, which stay alive and asleep so that the libraries can take short turns."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.suite.contenders import Contender, launcher, loopback_only

_REPOSITORY = Path(__file__).parents[2]
_DEADLINE_SECONDS = 600
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class JobError(Exception):
    pass


class Answer(NamedTuple):
    figure: float
    step_seconds: float
    traffic: float


class Job:
    """The ranks of one contender."""

    def __init__(self, contender: Contender, ranks: int, folder: Path) -> None:
        self._name, self._size = contender.name, ranks
        self._ranks: list[Connection] = []
        command = launcher(contender, ranks, folder)
        environment = os.environ | _ONE_THREAD | dict(contender.environment)
        environment["PATH"] = os.pathsep.join([os.path.dirname(command[0]), environment["PATH"]])
        prefix = loopback_only() if contender.isolated and not contender.hosts else []
        command = [*prefix, *command, "-m", "benchmarks.suite.rank", contender.interface]
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"{scratch}/driver")
            self._listener.listen(ranks)
            self._launcher = psutil.Popen(
                [*command, scratch],
                cwd=_REPOSITORY,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
            )
            self._resources = stack.pop_all()

    def wait_until_joined(self) -> None:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while len(self._ranks) < self._size:
            if wait([self._listener], 0.2):
                self._ranks.append(Connection(self._listener.accept()[0].detach()))
            elif self._launcher.poll() is not None or time.monotonic() > deadline:
                raise JobError(f"{self._name} did not start")

    def run(self, *trial: Any) -> Answer:
        """Each part of the answer is the worst rank's."""
        answers: list[tuple[float, ...]] = []
        waiting: list[Any] = list(self._ranks)
        try:
            for rank in waiting:
                rank.send(trial)
            while waiting:
                if not (ready := wait(waiting, _DEADLINE_SECONDS)):
                    raise JobError(f"{self._name} hung in {trial[0]}")
                answers.append(waiting.pop(waiting.index(ready[0])).recv())
        except (EOFError, ConnectionError):
            raise JobError(f"{self._name} failed in {trial[0]}") from None
        return Answer(*map(max, zip(*answers, strict=True)))

    def dismiss(self) -> None:
        self._listener.close()
        for rank in self._ranks:
            rank.close()

    def close(self) -> None:
        with self._resources:
            self.dismiss()
            try:
                self._launcher.wait(10)
            except psutil.TimeoutExpired:
                for process in [*self._launcher.children(recursive=True), self._launcher]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                self._launcher.wait()


class Jobs:
    """Starts each contender when it is first needed. All that are alive are placed alike."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._placement: object = None
        self._alive: dict[Contender, Job] = {}

    def start(self, contenders: list[Contender], ranks: int) -> list[Job]:
        if (placement := (ranks, contenders[0].hosts)) != self._placement:
            self.close()
            self._placement = placement
        for contender in contenders:
            if contender not in self._alive:
                self._alive[contender] = Job(contender, ranks, self._folder)
        for job in self._alive.values():
            job.wait_until_joined()
        return [self._alive[contender] for contender in contenders]

    def close(self) -> None:
        for job in self._alive.values():
            job.dismiss()
        while self._alive:
            self._alive.popitem()[1].close()
