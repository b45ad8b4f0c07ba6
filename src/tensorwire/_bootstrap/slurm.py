"""What Slurm's variables say, and when they do not speak of this process."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tensorwire._base.typed import variable

_SPECIAL_STEPS = 0xFFFFFFF0  # From here up: the batch script, salloc's shell and the like.


def in_step() -> bool:
    """A batch script has task variables too, but a program that it runs without srun is alone."""
    if step := variable("SLURM_STEP_ID", "SLURM_STEPID"):
        return step.isdecimal() and int(step) < _SPECIAL_STEPS
    return bool(variable("SLURM_PROCID")) and variable("ENVIRONMENT") != "BATCH"


def job() -> str:
    """An id for the step, or nothing outside one."""
    number = variable("SLURM_JOB_ID", "SLURM_JOBID") if in_step() else ""
    return number and f"slurm {number}.{variable('SLURM_STEP_ID', 'SLURM_STEPID')}"


def first_host() -> str:
    """The first name in the step's node list, which is like `rack[1-2]-gpu[08-12,15],login`."""
    node_list = variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    ranges = r"\[(\d+)(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
    host = re.split(r"[,\s]", re.sub(ranges, r"\1", node_list))[0]
    if node_list and not re.fullmatch(r"[\w.:-]+", host):
        raise ValueError(f"cannot read Slurm's node list {node_list!r}: set MASTER_ADDR")
    return host


def has_no_fellow_tasks() -> bool:
    """Whether we have the variables of a step whose other tasks do not run this program.

    So it is at the prompt of `srun --pty`, and in a batch script that was submitted from a step.
    The variables cannot tell, since every srun and sbatch inherits them. The processes can.
    """
    task = variable("SLURM_TASK_PID")
    on_terminal, in_batch = variable("SLURM_PTY_PORT"), variable("ENVIRONMENT") == "BATCH"
    if variable("SLURM_PROCID") != "0" or not task.isdecimal() or not (on_terminal or in_batch):
        return False
    if on_terminal and hasattr(sys, "ps1") and os.isatty(0):  # Python's own prompt.
        return True
    import psutil

    with suppress(psutil.Error, OSError):
        process: psutil.Process | None = psutil.Process()
        while process and process.pid != int(task):
            process = process.parent()
            if on_terminal and process and _controls_jobs(process.pid):
                return True
        daemon = psutil.Process(int(task)).parent()
        return bool(daemon and re.match(r"slurmstepd: \[\d+\.batch", " ".join(daemon.cmdline())))
    return False


def _controls_jobs(pid: int) -> bool:
    """An interactive shell has a terminal, and ignores Ctrl-Z. One that runs a script does not."""
    # The command's name comes first, in brackets. proc_pid_stat(5) numbers what follows from 3.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    terminal, ignored = int(fields[7 - 3]), int(fields[33 - 3])
    return bool(terminal and ignored >> (signal.SIGTSTP - 1) & 1)
