"""A reader's terminal: it saves the manual's programs, and runs its commands as they are typed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.children import DEADLINE, clean_environment

IMPORTS = "import os, signal\nimport numpy as np\nimport tensorwire as tw\n"


class Terminal:
    """Runs shell commands in `folder`, with this Python and its commands first on the path."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        self._started = []

    def save(self, code, name=None):
        """By default under the name in its first line."""
        file = self.folder / (name or re.match(r"# (\w+\.py)\n", code)[1])
        file.parent.mkdir(exist_ok=True)
        file.write_text(code)
        return file

    def add_command(self, name, script):
        self.save(f"#!/bin/sh\n{script}\n", f"bin/{name}").chmod(0o755)

    def start(self, commands, host=None, env=None):
        """Both streams come as `stdout`, and at once, as on a screen."""
        path = f"{self.folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        shell = subprocess.Popen(
            [*(host.prefix if host else []), "bash", "-ec", f'cd "$0"\n{commands}', self.folder],
            env=clean_environment(PATH=path, PYTHONUNBUFFERED=1, **(env or {})),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self._started.append(shell)
        return shell

    def run(self, commands, host=None, env=None):
        return output_of(self.start(commands, host, env))

    def close(self):
        for shell in self._started:
            with shell:
                if shell.returncode is None:
                    for process in psutil.Process(shell.pid).children(recursive=True):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
                    os.killpg(shell.pid, signal.SIGKILL)


def output_of(shell, status=0):
    """All that it has yet to print."""
    output = shell.communicate(timeout=DEADLINE)[0].decode()
    assert shell.returncode == status, output
    return output


def press_ctrl_c(shell):
    os.killpg(shell.pid, signal.SIGINT)


@pytest.fixture
def terminal(tmp_path):
    with contextlib.closing(Terminal(tmp_path)) as terminal:
        yield terminal
