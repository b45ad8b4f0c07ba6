"""A function in a process of its own, with any environment, that a test can talk to and signal."""

import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection

from tensorwire._tools.launch.pickling import pack

DEADLINE = 90
_LAUNCHER_PREFIXES = ("TENSORWIRE_", "OMPI_", "PMI", "SLURM_", "TORCHELASTIC_", "MASTER_", "GLOO_")
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from support.children import _main; _main()"
_parent = None


def launcher_variables():
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return [name for name in os.environ if name in names or name.startswith(_LAUNCHER_PREFIXES)]


def clean_environment(**extra):
    """Our environment without any launcher's variables, and with `extra`."""
    unwanted = launcher_variables()
    kept = {name: value for name, value in os.environ.items() if name not in unwanted}
    return kept | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in extra.items()}


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def wait_until(condition):
    """For states that send no event, such as a process being gone."""
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def tell(value=None):
    """In a child: send `value` to the test's `Child.hear`."""
    _parent.send(("told", value))


def hear():
    """In a child: wait for the test's `Child.tell`."""
    return _parent.recv()


class Child:
    """Runs `function(*args)`. `prefix` is a command to run Python under, such as `nsenter`."""

    def __init__(self, function, *args, env=None, prefix=()):
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *sys.path],
                env=clean_environment(**(env or {})),
                pass_fds=[theirs.fileno()],
            )
        self.pid = self.process.pid
        self._pipe = Connection(ours.detach())
        self._pipe.send_bytes(pack((function, args))[0])

    def tell(self, value=None):
        self._pipe.send(value)

    def hear(self):
        return self._next("told")

    def result(self):
        """What the function returned. What it raised is raised here."""
        return self._next("returned")

    def is_quiet(self):
        """Whether it has neither told anything nor finished."""
        return not self._pipe.poll(0)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()

    def _next(self, expected):
        assert self._pipe.poll(DEADLINE), f"no word from process {self.pid}"
        kind, value = self._pipe.recv()
        if kind == "raised":
            error, text = value
            raise error from RuntimeError(text)
        assert kind == expected, f"the child {kind} {value!r}"
        return value


def _main():
    global _parent
    _parent = Connection(int(sys.argv[1]))
    function, args = pickle.loads(_parent.recv_bytes())
    try:
        _parent.send(("returned", function(*args)))
    except Exception as error:
        _parent.send(("raised", (error, traceback.format_exc())))
