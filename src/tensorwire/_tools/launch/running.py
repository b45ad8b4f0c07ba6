"""Running a command as the ranks of a job."""

import contextlib
import os
import signal
import traceback
from collections.abc import Mapping, Sequence
from typing import NoReturn

from tensorwire._bootstrap.net import descriptors
from tensorwire._tools.launch import processes
from tensorwire._tools.launch.environment import job_environment
from tensorwire._tools.launch.relay import Relay
from tensorwire._tools.launch.supervisor import (
    ENDING,
    HANDLED,
    RELAYED,
    SPARE_DESCRIPTORS,
    Restarts,
    Supervisor,
    first_of,
)


def run_job(
    command: Sequence[str],
    size: int,
    *,
    environment: Mapping[str, str],
    label: bool,
    keep_going: bool,
    grace: float,
    restarts: int = 0,
) -> int:
    """Run the job from the main thread, and return its status as a shell would give it."""
    launcher = os.getpid()
    variables = job_environment(size, environment, restarts)
    processes.settle_standard_streams()
    # Under nohup a hang-up stays ignored.
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    passed_on = {*ENDING, *RELAYED} - ({signal.SIGHUP} if nohup else set())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()  # In case the supervisor is killed.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    if not (pid := os.fork()):
        status = 1
        try:
            os.environ.clear()
            os.environ.update(variables)
            relay = Relay.for_job(size, label)
            descriptors.require(len(relay.streams) * size + SPARE_DESCRIPTORS, "the launcher")
            supervisor = Supervisor(
                launcher,
                size,
                relay,
                keep_going=keep_going,
                grace=grace,
                restarts=Restarts(restarts, lambda: _execute(command)),
                announce=lambda text: relay.announce(_line(text)),
            )
            status = _supervise(supervisor, command)
        except (OSError, RuntimeError) as error:  # Out of descriptors, processes or threads.
            _say(f"cannot start {size} ranks: {error}")
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    handlers = {
        number: signal.signal(number, lambda number, _: os.kill(pid, number))
        for number in passed_on
    }
    handlers[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, lambda *_: _suspend(pid))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Unreaped, its id cannot be reused.
    processes.signal_group(pid, signal.SIGKILL)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status < 0:
        processes.end_descendants()
        _say(f"the ranks' supervisor {processes.describe_status(status)}")
    return processes.shell_status(status)


def _suspend(supervisor: int) -> None:
    """Ctrl-Z: stop the job with us. The supervisor stays awake, in case we are killed."""
    processes.signal_group(supervisor, signal.SIGSTOP)
    os.kill(supervisor, signal.SIGCONT)
    os.kill(os.getpid(), signal.SIGSTOP)
    processes.signal_group(supervisor, signal.SIGCONT)


def _supervise(supervisor: Supervisor, command: Sequence[str]) -> int:
    if supervisor.start() is not None:
        _execute(command)
    supervisor.watch()
    if supervisor.failures:
        first = first_of(supervisor.failures)
        _say(f"rank {first.rank} failed first: it {processes.describe_status(first.status)}")
        return processes.shell_status(first.status)
    return processes.shell_status(-(supervisor.ended_by or 0))


def _execute(command: Sequence[str]) -> NoReturn:
    try:
        processes.become(command)
    except OSError as error:
        _say(f"cannot run {command[0]}: {error.strerror}")
        os._exit(127)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, _line(text))


def _line(text: str) -> bytes:
    return os.fsencode(f"tensorwire run: {text}\n")
