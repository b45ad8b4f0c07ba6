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

from tensorwire import _lifetime
from tensorwire._communicator import init
from tensorwire._launch import parcels
from tensorwire._launch.supervisor import Supervisor
from tensorwire._rendezvous import blame

_GRACE_S = 3.0


@dataclass
class Order:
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

    parcel: bytes | None
    traceback: str = ""
    time: float = 0.0
    excused: bool = False


def main(order_file: int) -> None:
    order: Order = parcels.take(order_file)
    os.close(order_file)
    sys.argv = order.argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # Whole lines, and none lost if a rank is killed.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    size = len(order.outcome_files)
    for name in order.preload:
        with contextlib.suppress(Exception):  # The rank that needs it will say what is wrong.
            importlib.import_module(name)
    gc.freeze()  # The ranks then share these pages, and exit sooner.
    supervisor = Supervisor(order.launcher, size, keep_going=order.keep_going, grace=_GRACE_S)
    rank = supervisor.start()
    if rank is None:
        supervisor.watch()
        parcels.put(order.failures_file, supervisor.failures)
        os._exit(0)
    outcome_file = order.outcome_files.pop(rank)
    os.set_inheritable(outcome_file, False)
    for descriptor in (*order.outcome_files, order.failures_file):
        os.close(descriptor)
    _reseed()
    sys.exit(_run(order, outcome_file))


def _reseed() -> None:
    """Forked ranks would otherwise all draw the same random numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _run(order: Order, outcome_file: int) -> int:
    pid = os.getpid()
    comm = None
    try:
        function, args = pickle.loads(order.call)
        # It is left to the exit to close, since threads and exit handlers may still use it.
        comm = init() if order.joins else None
        result = function(*args) if comm is None else function(comm, *args)
        outcome = Outcome(parcels.pack(result)[0])
    except BaseException as error:
        if not _lifetime.is_failure(error):
            outcome = Outcome(pickle.dumps(None))
        else:
            failed_at = time.monotonic()  # Before closing makes the others fail too.
            _lifetime.note_failure()
            blame.excuse_if_peer_was_lost()
            outcome = _failure(error, failed_at)
            if comm is not None:
                with contextlib.suppress(RuntimeWarning):  # Made an error, it would hide this one.
                    comm._shut(after_exception=True)
    if os.getpid() == pid:  # Not a child that the function forked.
        parcels.put(outcome_file, outcome)
        if comm is not None and not comm.closed:
            _lifetime.close_unless_threads_end(comm.close)
    return 1 if outcome.traceback else 0


def _failure(error: BaseException, failed_at: float) -> Outcome:
    try:
        parcel = parcels.pack(error)[0] if isinstance(error, Exception) else None
    except Exception:
        parcel = None
    text = "".join(traceback.format_exception(error))
    return Outcome(parcel, text, failed_at, blame.is_peer_loss(error))
