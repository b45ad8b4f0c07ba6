"""The caller's end of `tw.spawn`: start the supervisor, wait for it, and read what came back."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from tensorwire import _core
from tensorwire._base import errors
from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap.net import descriptors
from tensorwire._tools.launch import pickling, processes
from tensorwire._tools.launch.environment import job_environment
from tensorwire._tools.launch.spawn_child import Outcome, SpawnSpec
from tensorwire._tools.launch.supervisor import KILL_ALL, SPARE_DESCRIPTORS, Failure, first_of

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from tensorwire._tools.launch.spawn_child import main; main(int(sys.argv[1]))"
)


class RankTraceback(Exception):
    """Shows where an exception was raised in another process."""


def gather(
    call: tuple[object, ...],
    size: int,
    *,
    joins: bool,
    timeout: float | None,
    env: Mapping[str, str],
    keep_going: bool,
) -> list[Any]:
    try:
        pickled, preload = pickling.pack((*call, pickling.Registrations()))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"cannot send fn and args to new processes: {error}") from error
    descriptors.require(size + SPARE_DESCRIPTORS, f"spawning {size} ranks")
    processes.settle_standard_streams()
    with contextlib.ExitStack() as stack:
        files = []
        for _ in range(size + 2):
            files.append(_core.create_memory_file("tensorwire-spawn"))
            stack.callback(os.close, files[-1])
        spec_file, failures_file, *outcome_files = files
        spec = SpawnSpec(
            os.getpid(), pickled, joins, preload, keep_going, sys.argv, outcome_files, failures_file
        )
        pickling.put(spec_file, spec)
        status = _supervise(spec_file, files, job_environment(size, env), timeout)
        outcomes: list[Outcome | None] = [pickling.take(file) for file in outcome_files]
        failures: list[Failure] | None = pickling.take(failures_file)
    if status is None and (keep_going or not failures):
        late = ", ".join(str(rank) for rank, outcome in enumerate(outcomes) if not outcome)
        detail = f"no result from rank {late}" if late else "the ranks returned but did not exit"
        raise errors.TimeoutError(f"spawn timed out after {timeout:g} s: {detail}")
    if failures is None:
        raise errors.Error(f"the ranks' supervisor {processes.describe_status(status or 0)}")
    return _results(outcomes, failures, keep_going)


def _supervise(
    spec_file: int, files: list[int], environment: dict[str, str], timeout: float | None
) -> int | None:
    """The supervisor's status, or `None` if time ran out. Either way the job is gone."""
    paths = [entry for entry in sys.path if isinstance(entry, str)]
    command = [sys.executable, "-c", _BOOTSTRAP, str(spec_file), *paths]
    supervisor = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, pass_fds=files
    )
    finished = False
    try:
        finished = _exits_within(supervisor.pid, timeout)
    except KeyboardInterrupt:
        os.kill(supervisor.pid, signal.SIGINT)
        finished = _exits_within(supervisor.pid, None)
        raise
    finally:
        if not finished:
            os.kill(supervisor.pid, KILL_ALL)
            _exits_within(supervisor.pid, None)
        processes.signal_group(supervisor.pid, signal.SIGKILL)
        supervisor.wait()
    return supervisor.returncode if finished else None


def _exits_within(pid: int, timeout: float | None) -> bool:
    """Leaves the process unreaped, so that its id still names its group."""
    deadline = Deadline(timeout)
    flags = os.WEXITED | os.WNOWAIT | (0 if timeout is None else os.WNOHANG)
    with contextlib.suppress(ChildProcessError):  # The caller ignores SIGCHLD.
        while not os.waitid(os.P_PID, pid, flags):
            if deadline.has_passed():
                return False
            time.sleep(0.005)
    return True


def _results(
    outcomes: list[Outcome | None], failures: list[Failure], keep_going: bool
) -> list[Any]:
    failed = {failure.rank: failure for failure in failures}
    for rank, outcome in enumerate(outcomes):
        if outcome and outcome.traceback:
            failed[rank] = Failure(rank, 1, outcome.time, outcome.excused)
        elif not outcome and (keep_going or not failures):
            failed.setdefault(rank, Failure(rank, 0, 0.0))
    if failed and not keep_going:
        first = first_of(list(failed.values()))
        raise _exception(first, outcomes[first.rank])
    return [
        pickle.loads(outcome.pickled)
        if outcome and outcome.pickled and rank not in failed
        else _exception(failed[rank], outcome)
        for rank, outcome in enumerate(outcomes)
    ]


def _exception(failure: Failure, outcome: Outcome | None) -> Exception:
    if not outcome or not outcome.traceback:
        when = "after" if outcome else "before"
        ending = processes.describe_status(failure.status)
        return errors.Error(f"rank {failure.rank} {ending} {when} it returned")
    try:
        error: Exception = pickle.loads(outcome.pickled or b"")
    except Exception:
        return errors.Error(f"rank {failure.rank} failed:\n{outcome.traceback}")
    error.add_note(f"Raised in rank {failure.rank}.")
    error.__cause__ = RankTraceback(f"in rank {failure.rank}\n{outcome.traceback}")
    return error
