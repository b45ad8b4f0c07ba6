"""Tests whose body is what each rank of a job runs, once on every path that a message can take.

@ranks(2)
def test_hello(comm):
    comm.send("hello", 1) if comm.rank == 0 else comm.recv(0)
"""

import contextlib
import inspect
import mmap
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.children import DEADLINE, launcher_variables, wait_until

import tensorwire as tw

KIB, MIB = 1 << 10, 1 << 20
SMALL, LARGE = 100, 2 * MIB + 1  # Buffered on every path, and offered on every path.
BRIEF = 0.02  # A timeout that is meant to run out.
PATHS = {
    "shm": {},
    "shm-no-attach": {"TENSORWIRE_CROSS_MEMORY": "off"},
    "tcp": {"TENSORWIRE_TRANSPORT": "tcp"},
    "tls": {"TENSORWIRE_TRANSPORT": "tcp", "TENSORWIRE_ENCRYPT": "on", "TENSORWIRE_SECRET": "key"},
}
NO_BUDGET = {"TENSORWIRE_BUDGET": "0"}  # An offer then waits for its receive, whatever happens.


def marked(paths):
    """As parameters of a test. The runs over TLS are slow ones."""
    return [pytest.param(path, marks=[pytest.mark.slow] * (path == "tls")) for path in paths]


def _usual_paths(body):
    suite = Path(inspect.getfile(inspect.unwrap(body))).parent.name
    return [
        path for path in PATHS if suite in ("conformance", "servers", "elastic") or path != "tls"
    ]


def ranks(size, *, paths=None, env=None, killed=(), torch=False, forker=None, joins=True):
    """Run `body(comm, **parameters)` in `size` processes, with `comm.side` as their `Side`.

    The ranks in `killed` must die of SIGKILL. Without `joins`, the body gets the `Side` itself.
    `forker` names a fixture of forkers.py, for ranks that need other imports than `torch` gives.
    Without `paths` it runs on all, though over TLS only for conformance, servers and elastic.
    """
    forker = forker or ("torch_rank_forker" if torch else "rank_forker")

    def decorate(body):
        def test(request, path, **parameters):
            run = request.getfixturevalue(forker).run
            settings = PATHS[path] | (env or {})
            run(size, _be, body, parameters, path, settings, killed, joins, killed=killed)

        names = ["request", "path", *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names
        )
        return pytest.mark.parametrize("path", marked(paths or _usual_paths(body)))(test)

    return decorate


def _be(place, body, parameters, path, settings, killed, joins):
    for name in launcher_variables():
        del os.environ[name]
    os.environ.update(settings)
    warnings.simplefilter("error", RuntimeWarning)
    side = Side(place, path)
    with side.join() if joins else contextlib.nullcontext(side) as subject:
        body(subject, **parameters)
        if side.rank in killed:
            time.sleep(DEADLINE)
        side.meet(without=killed)  # A rank that left early would count as lost.


class Side:
    """Lets ranks talk to and signal each other without the code under test."""

    def __init__(self, place, path):
        self.rank, self.size, self.folder, self.path = place.rank, place.size, place.folder, path
        self.over_tcp = path in ("tcp", "tls")
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._meetings = np.zeros(self.size, np.int64)  # With each peer, so far.
        self._board = os.open(self.folder / "meetings", os.O_RDWR | os.O_CREAT)
        self._to = {peer: self._pipe(self.rank, peer) for peer in self._peers}
        self._from = {peer: self._pipe(peer, self.rank) for peer in self._peers}
        for peer in self._peers:
            self.tell(peer, os.getpid())
        self.pids = {peer: self.hear(peer) for peer in self._peers}

    def _pipe(self, source, target):
        name = self.folder / f"side-{source}-{target}"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(name)
        return Connection(os.open(name, os.O_RDWR))

    def join(self, name="default", timeout=DEADLINE, **options):
        store = f"file://{self.folder}/store"
        comm = tw.init(self.rank, self.size, store, name=name, timeout=timeout, **options)
        comm.side = self
        return comm

    def shared_memory(self, nbytes):
        """The same zeroed bytes in every rank."""
        with open(self.folder / "shared", "a+b") as file:
            file.truncate(nbytes)
            return mmap.mmap(file.fileno(), nbytes)

    def tell(self, peer, value=None):
        self._to[peer].send(value)

    def hear(self, peer):
        return self._from[peer].recv()

    def has_word(self, peer, seconds=0):
        return self._from[peer].poll(seconds)

    def meet(self, without=()):
        peers = [peer for peer in self._peers if peer not in without]
        # One write tells them all, since the first to go on may kill or stop this rank.
        self._meetings[peers] += 1
        row_bytes = self._meetings.nbytes
        os.pwrite(self._board, self._meetings.tobytes(), self.rank * row_bytes)

        def has_come(peer):
            count = os.pread(self._board, 8, peer * row_bytes + 8 * self.rank)
            return int.from_bytes(count, sys.byteorder) >= self._meetings[peer]

        wait_until(lambda: all(map(has_come, peers)))

    @contextlib.contextmanager
    def stopped(self, peer):
        os.kill(self.pids[peer], signal.SIGSTOP)
        self._wait_for_threads(peer, psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            os.kill(self.pids[peer], signal.SIGCONT)

    def kill(self, peer):
        os.kill(self.pids[peer], signal.SIGKILL)
        self._wait_for_threads(peer, psutil.STATUS_ZOMBIE)

    def _wait_for_threads(self, peer, status):
        def all_there():
            with contextlib.suppress(psutil.NoSuchProcess):
                threads = map(int, os.listdir(f"/proc/{self.pids[peer]}/task"))
                return all(psutil.Process(thread).status() == status for thread in threads)

        wait_until(all_there)


def pattern(nbytes, seed=0):
    """Bytes that differ with the seed, and repeat at no power of two."""
    period = np.random.default_rng(seed).integers(1, 256, min(nbytes, 4099), np.uint8)
    return np.resize(period, nbytes)


def is_pattern(array, nbytes, seed=0):
    return np.array_equal(array, pattern(nbytes, seed))


def counter(comm, name, peer):
    return comm._traffic()[0][peer][name]


def in_thread(function, *args, **keywords):
    """Start a daemon thread, and return its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until_pending(comm, count):
    wait_until(lambda: comm._pending()[1] == count)


def signal_during(call, afterwards=lambda: None):
    """Send a real SIGINT while `call`, a lambda around one call, is blocked."""
    main = threading.get_ident()

    def is_blocked():
        # This thread runs while the other's frame stands still only if a call let go of the GIL.
        before = sys._current_frames()[main]
        place = before.f_lasti
        time.sleep(0.01)
        frame = sys._current_frames()[main]
        if frame is not before or frame.f_lasti != place:
            return False
        while frame is not None and frame.f_code is not call.__code__:
            frame = frame.f_back
        return frame is not None

    def interrupt():
        wait_until(is_blocked)
        os.kill(os.getpid(), signal.SIGINT)
        afterwards()

    interrupter = in_thread(interrupt)
    parent = os.getpid()
    try:
        return call()
    finally:
        if os.getpid() == parent:  # A handler may have forked.
            interrupter.result()


def ctrl_c_during(call, afterwards=lambda: None):
    with pytest.raises(KeyboardInterrupt):
        signal_during(call, afterwards)
