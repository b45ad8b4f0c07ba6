"""The other end of `tw.spawn`: a new interpreter that imports once and forks the ranks."""

import contextlib
import gc
import importlib
import io
import os
import pickle
import sys
import time
import traceback
from dataclasses import dataclass

from tensorwire._base import lifetime
from tensorwire._bootstrap import failure_cause
from tensorwire._comm.job import init
from tensorwire._tools.launch import pickling
from tensorwire._tools.launch.relay import Relay
from tensorwire._tools.launch.supervisor import Supervisor

_GRACE_S = 3.0


@dataclass
class SpawnSpec:
    launcher: int
    call: bytes
    joins: bool
    preload: set[str]
    keep_going: bool
    argv: list[str]
    outcome_files: list[int]
    failures_file: int


@dataclass
class Outcome:
    """A rank's pickled result, or else its pickled exception and the text of its traceback."""

    pickled: bytes | None
    traceback: str = ""
    time: float = 0.0
    excused: bool = False


def main(spec_file: int) -> None:
    spec: SpawnSpec = pickling.take(spec_file)
    os.close(spec_file)
    sys.argv = spec.argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # Whole lines, and none lost if a rank is killed.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    size, relay = len(spec.outcome_files), Relay([])  # The ranks write to our own streams.
    for name in spec.preload:
        with contextlib.suppress(Exception):  # The rank that needs it will say what is wrong.
            importlib.import_module(name)
    gc.freeze()  # The ranks then share these pages, and exit sooner.
    supervisor = Supervisor(spec.launcher, size, relay, keep_going=spec.keep_going, grace=_GRACE_S)
    rank = supervisor.start()
    if rank is None:
        supervisor.watch()
        pickling.put(spec.failures_file, supervisor.failures)
        os._exit(0)
    outcome_file = spec.outcome_files.pop(rank)
    os.set_inheritable(outcome_file, False)
    for descriptor in (*spec.outcome_files, spec.failures_file):
        os.close(descriptor)
    _reseed()
    sys.exit(_run(spec, outcome_file))


def _reseed() -> None:
    """Forked ranks would otherwise all draw the same random numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _run(spec: SpawnSpec, outcome_file: int) -> int:
    pid = os.getpid()
    comm = None
    try:
        function, args, _ = pickle.loads(spec.call)
        # It is left to the exit to close, since threads and exit handlers may still use it.
        comm = init() if spec.joins else None
        result = function(*args) if comm is None else function(comm, *args)
        outcome = Outcome(pickling.pack(result)[0])
    except BaseException as error:
        if not lifetime.is_failure(error):
            outcome = Outcome(pickle.dumps(None))
        else:
            failed_at = time.monotonic()  # Before closing makes the others fail too.
            lifetime.note_failure()
            failure_cause.excuse_if_peer_was_lost()
            outcome = _failure(error, failed_at)
            if comm is not None:
                with contextlib.suppress(RuntimeWarning):  # Made an error, it would hide this one.
                    comm._close_after_failure()
    if os.getpid() == pid:  # Not a child that the function forked.
        pickling.put(outcome_file, outcome)
        if comm is not None and not comm._latest().closed:
            lifetime.close_unless_threads_end(lambda: comm._shut(after_exception=False))
    return 1 if outcome.traceback else 0


def _failure(error: BaseException, failed_at: float) -> Outcome:
    try:
        pickled = pickling.pack(error)[0] if isinstance(error, Exception) else None
    except Exception:
        pickled = None
    text = "".join(traceback.format_exception(error))
    return Outcome(pickled, text, failed_at, failure_cause.is_peer_loss(error))
