"""The process between a launcher and its ranks.

It is a process of its own so that it outlives a launcher that is killed, and can then end the
ranks and everything they started. If it is killed itself, the kernel kills the ranks.
"""

import contextlib
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from tensorwire._base import settings
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap import yama
from tensorwire._bootstrap.failure_cause import excuse, mailbox
from tensorwire._tools.launch import processes
from tensorwire._tools.launch.environment import rank_environment
from tensorwire._tools.launch.relay import Relay

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
RELAYED = (signal.SIGUSR1, signal.SIGUSR2)
KILL_ALL = signal.SIGRTMIN
"""Asks a supervisor to kill the job at once."""

HANDLED = (*ENDING, *RELAYED, KILL_ALL, signal.SIGCHLD)
SPARE_DESCRIPTORS = 10
"""What starting a job takes besides the descriptors for each rank."""

_SETTLE_S = 1.0  # After a failure, the others get this long to report the loss and exit.
_MAIL_LIMIT = 4096  # More than the mailbox holds, yet a flood cannot keep us from our other work.


@dataclass
class Failure:
    rank: int
    status: int
    time: float
    excused: bool = False
    """It failed because it lost a peer."""


def first_of(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: (failure.excused, failure.time))


class Supervisor:
    """Made in a new child of `launcher`, which then calls `start` and `watch`."""

    def __init__(
        self, launcher: int, size: int, relay: Relay, *, keep_going: bool, grace: float
    ) -> None:
        self.failures: list[Failure] = []
        self.ended_by: int | None = None
        self._size, self._keep_going, self._grace = size, keep_going, grace
        self._ranks: dict[int, int] = {}
        job = settings.JOB.read()
        self._excuses = {excuse(job, str(rank)): rank for rank in range(size)}
        self._excused: set[int | None] = set()
        self._relay = relay
        self._stopping = False
        self._kill_at = math.inf
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
        # Apart from the launcher's group, a terminal's Ctrl-C reaches the ranks once, through us.
        # A background group may not use its terminal, but another session may.
        os.setsid() if any(map(os.isatty, (0, 1, 2))) else os.setpgid(0, 0)
        processes.signal_when_orphaned(launcher, KILL_ALL)
        processes.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._mailbox.bind(mailbox(job))

    def start(self) -> int | None:
        """Fork the ranks. Returns the rank in each of them, and `None` in the supervisor."""
        supervisor = os.getpid()
        outputs: list[tuple[int, int, int]] = []
        for rank in range(self._size):
            pipes = {streams: os.pipe() for streams in self._relay.streams}
            if not (pid := os.fork()):
                for streams, (_, writer) in pipes.items():
                    for stream in streams:
                        os.dup2(writer, stream)
                self._become_rank(supervisor, rank)
                return rank
            self._ranks[pid] = rank
            for streams, (reader, writer) in pipes.items():
                os.close(writer)
                outputs.append((reader, streams[0], rank))
        for output in outputs:
            self._relay.follow(*output)
        return None

    def _become_rank(self, supervisor: int, rank: int) -> None:
        processes.signal_when_orphaned(supervisor, signal.SIGKILL)
        self._mailbox.close()
        os.environ.update(rank_environment(rank))
        yama.name_supervisor(supervisor)  # Not the launcher, which may have other children.
        if rank:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)

    def watch(self, on_failure: Callable[[Failure], None] = lambda failure: None) -> None:
        """Return once every process of the job is gone."""
        signals, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(bell)
        for number in HANDLED:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
        poll = select.poll()
        poll.register(signals, select.POLLIN)
        poll.register(self._mailbox, select.POLLIN)
        try:
            while self._reap(on_failure) and time.monotonic() < self._kill_at:
                if time.monotonic() >= self._stop_at():
                    self._stop(signal.SIGTERM)
                seconds = min(self._stop_at(), self._kill_at) - time.monotonic()
                poll.poll(1000 * max(0, min(seconds, 3600)))
                self._obey(signals)
        finally:
            processes.end_descendants()
        # A slow reader gets all the output, unless we have been told to go.
        leave = Deadline(_SETTLE_S)
        while self._relay.busy(0.1):
            self._obey(signals)
            if (self.ended_by or self._kill_at == -math.inf) and leave.has_passed():
                break

    def _stop_at(self) -> float:
        if self._stopping or self._keep_going or not self.failures:
            return math.inf
        first = first_of(self.failures)
        # If only bystanders have exited so far, the rank that they lost is still on its way out.
        return first.time + (max(self._grace, _SETTLE_S) if first.excused else _SETTLE_S)

    def _stop(self, number: int) -> None:
        self._signal_ranks(number)
        self._signal_ranks(signal.SIGCONT)
        self._stopping = True
        self._kill_at = min(self._kill_at, Deadline(self._grace).end)

    def _signal_ranks(self, number: int) -> None:
        for pid in self._ranks:
            with contextlib.suppress(PermissionError):
                os.kill(pid, number)

    def _obey(self, signals: int) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(signals, 4096):
                if number in RELAYED:
                    self._signal_ranks(number)
                elif number == KILL_ALL or number == self.ended_by == signal.SIGINT:
                    self._kill_at = -math.inf
                elif number in ENDING and not self.ended_by:
                    self.ended_by = number
                    self._stop(number)

    def _reap(self, on_failure: Callable[[Failure], None]) -> bool:
        """Collect the children that have exited, and say whether any rank still runs."""
        while self._ranks:
            pid, status = os.waitpid(-1, os.WNOHANG)
            with contextlib.suppress(BlockingIOError):
                for _ in range(_MAIL_LIMIT):
                    self._excused.add(self._excuses.get(self._mailbox.recv(64)))
            if not pid:
                break
            rank = self._ranks.pop(pid, None)
            if rank is not None and status and not self._stopping:
                status = os.waitstatus_to_exitcode(status)
                self.failures.append(Failure(rank, status, time.monotonic(), rank in self._excused))
                on_failure(self.failures[-1])
        return bool(self._ranks)
