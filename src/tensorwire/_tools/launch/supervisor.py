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
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tensorwire._base import settings
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap import mailbox, yama
from tensorwire._bootstrap.net import descriptors
from tensorwire._tools.launch import processes
from tensorwire._tools.launch.environment import rank_environment
from tensorwire._tools.launch.relay import Relay
from tensorwire._tools.launch.roster import Incarnation, Roster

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


@dataclass
class Restarts:
    limit: int
    """For the whole job."""
    run_rank: Callable[[], NoReturn]
    """It must `exec`, since it is called in the fork of a process that has threads."""
    used: int = 0


def first_of(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: (failure.excused, failure.time))


class Supervisor:
    """Made in a new child of `launcher`, which then calls `start` and `watch`."""

    def __init__(
        self,
        launcher: int,
        size: int,
        relay: Relay,
        *,
        keep_going: bool,
        grace: float,
        restarts: Restarts | None = None,
        announce: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.failures: list[Failure] = []
        """Those that no restart made good."""
        self.ended_by: int | None = None
        self._size, self._keep_going, self._grace = size, keep_going, grace
        self._restarts, self._announce = restarts, announce
        self._roster = Roster()
        self._job = settings.JOB.read()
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
        self._inherited_handlers = {number: signal.getsignal(number) for number in HANDLED}
        self._mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._mailbox.bind(mailbox.address(self._job))

    def start(self) -> int | None:
        """Fork the ranks. Returns the rank in each of them, and `None` in the supervisor."""
        supervisor = os.getpid()
        outputs: list[tuple[int, int, int]] = []
        for rank in range(self._size):
            pipes = {streams: os.pipe() for streams in self._relay.streams}
            incarnation = Incarnation(rank)
            if not (pid := os.fork()):
                writers = {streams: writer for streams, (_, writer) in pipes.items()}
                self._become_rank(supervisor, incarnation, writers)
                return rank
            self._roster.add(pid, incarnation)
            for streams, (reader, writer) in pipes.items():
                os.close(writer)
                outputs.append((reader, streams[0], rank))
        for output in outputs:
            self._relay.follow(*output)
        return None

    def _start_again(self, incarnation: Incarnation, run_rank: Callable[[], NoReturn]) -> int:
        """Returns the new process's id. All that can fail comes before the process exists."""
        supervisor = os.getpid()
        # What a failed process left running keeps its pipes open, so the need can grow.
        descriptors.require(2 * len(self._relay.streams), "the launcher")
        with contextlib.ExitStack() as stack:
            # Until the child has dropped our handlers, its signals would pass for ours.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            writers = {}
            for streams in self._relay.streams:
                reader, writers[streams] = os.pipe()
                stack.callback(os.close, writers[streams])
                try:
                    self._relay.follow(reader, streams[0], incarnation.rank)
                except RuntimeError:
                    os.close(reader)
                    raise
            # Python warns of forking with threads, but the child takes none of the relay's locks.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if pid := os.fork():
                return pid
            try:
                signal.set_wakeup_fd(-1)
                for number, handler in self._inherited_handlers.items():  # As ignored by nohup.
                    signal.signal(number, handler or signal.SIG_DFL)
                self._become_rank(supervisor, incarnation, writers)
                run_rank()
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)

    def _become_rank(
        self, supervisor: int, incarnation: Incarnation, writers: dict[tuple[int, ...], int]
    ) -> None:
        for streams, writer in writers.items():
            for stream in streams:
                os.dup2(writer, stream)
        processes.signal_when_orphaned(supervisor, signal.SIGKILL)
        self._mailbox.close()
        os.environ.update(rank_environment(incarnation))
        yama.name_supervisor(supervisor)  # Not the launcher, which may have other children.
        if incarnation.rank:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)

    def watch(self) -> None:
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
            while self._tend_ranks() and time.monotonic() < self._kill_at:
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
        for pid in self._roster.running:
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

    def _tend_ranks(self) -> bool:
        """Act on the ranks that have exited, and say whether any still runs."""
        failed = self._reap()
        self._read_mail()  # After reaping, so that it has all that the dead have posted.
        if not self._stopping:
            for incarnation, status in failed:
                self._handle_failure(incarnation, status)
            if self._roster.running and self._roster.has_no_member_left():
                self._dismiss_replacements()
        return bool(self._roster.running)

    def _reap(self) -> list[tuple[Incarnation, int]]:
        """Collect the children that have exited. Returns the ranks that failed, and how."""
        failed = []
        while self._roster.running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if (incarnation := self._roster.running.pop(pid, None)) and status:
                failed.append((incarnation, os.waitstatus_to_exitcode(status)))
        return failed

    def _read_mail(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MAIL_LIMIT):
                if note := mailbox.open_note(self._job, self._mailbox.recv(mailbox.NOTE_LIMIT)):
                    self._roster.take_note(*note)

    def _handle_failure(self, failed: Incarnation, status: int) -> None:
        event = f"rank {failed.rank} {processes.describe_status(status)}"
        if self._restart(failed, status, event):
            return
        self.failures.append(Failure(failed.rank, status, time.monotonic(), failed.lost_a_peer))
        if self._keep_going:
            self._announce(f"{event}; keeping going")

    def _restart(self, failed: Incarnation, status: int, event: str) -> bool:
        restarts = self._restarts
        is_ending = min(self._stop_at(), self._kill_at) < math.inf
        if not restarts or restarts.used == restarts.limit or is_ending:
            return False
        if self._roster.has_no_member_left():
            return False
        successor = self._roster.successor_of(failed, status)
        try:
            self._roster.replace(failed, self._start_again(successor, restarts.run_rank), successor)
        except (OSError, RuntimeError) as error:  # Out of descriptors, processes or threads.
            self._announce(f"cannot restart rank {failed.rank}: {error}")
            return False
        restarts.used += 1
        self._announce(f"{event}; restarting it ({restarts.used} of {restarts.limit})")
        return True

    def _dismiss_replacements(self) -> None:
        ranks = sorted(incarnation.rank for incarnation in self._roster.running.values())
        whom = ", ".join(f"rank {rank}" for rank in ranks)
        self._announce(f"no member of the job is left to admit a replacement; ending {whom}")
        for rank, status in self._roster.failures_at_the_end():
            self.failures.append(Failure(rank, status, time.monotonic()))
        self._stop(signal.SIGTERM)
