"""The `tensorwire` command, as a fixture."""

import subprocess
import sys
import textwrap

import pytest
from support.children import DEADLINE, clean_environment

PRELUDE = """\
import os, signal, sys, threading, time
import numpy as np
import tensorwire as tw
comm = tw.init(name=os.path.basename(os.getcwd()) + str(os.getppid()))
rank = comm.rank
"""


class Command:
    """Runs `tensorwire` in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, *arguments, env=None, prefix=(), **popen):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | popen
        command = [*prefix, sys.executable, "-m", "tensorwire", *map(str, arguments)]
        environment = clean_environment(COLUMNS=200, **(env or {}))
        self.started.append(
            subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **options)
        )
        return self.started[-1]

    def __call__(self, *arguments, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=2 * DEADLINE)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def output_of_job(self, program, ranks):
        """Run this text as a job, which must succeed."""
        (self.folder / "app.py").write_text(program)
        job = self("run", "-n", ranks, "app.py")
        assert job.returncode == 0, job.stderr
        return job.stdout

    def script(self, code):
        """Write a program whose ranks join, and then run `code` from line 6."""
        (self.folder / "app.py").write_text(PRELUDE + textwrap.dedent(code).lstrip("\n"))
        return "app.py"


@pytest.fixture
def tensorwire(tmp_path):
    command = Command(tmp_path)
    yield command
    for process in command.started:
        with process:
            process.kill()
