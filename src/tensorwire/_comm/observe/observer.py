"""A sleeping thread beside each communicator, which answers `tensorwire status` and saves traces.

It listens on an abstract Unix socket, which goes with the process. It reads nothing from a caller:
one of our own user gets a report, and any other gets nothing.
"""

import _thread
import contextlib
import json
import os
import re
import select
import signal
import socket
import threading
import time
import warnings

from tensorwire._base import locks
from tensorwire._base.settings import RankSettings
from tensorwire._base.threads import Bell
from tensorwire._bootstrap.net import sockets
from tensorwire._comm.observe.recording import Recording
from tensorwire._comm.observe.report import Subject, report

SOCKET_NAME = re.compile(
    r"tensorwire-status-(?P<user>\d+)-(?P<job>[0-9a-f]{12})-(?P<rank>\d+)-of-(?P<size>\d+)-[0-9a-f]+"
)
_SAVE_PERIOD_MS = 100
_SLOW_READER_SECONDS = 2.0
_START_SECONDS = 1.0
_SHORTAGE_PAUSE_SECONDS = 0.1  # A caller stays in the queue, and would keep us spinning.

_own_threads: set[int] = set()
os.register_at_fork(after_in_child=_own_threads.clear)


class Observer:
    """A job must run even if it cannot be observed, so nothing here raises."""

    def __init__(self, subject: Subject, settings: RankSettings) -> None:
        self._subject = subject
        self._answers = settings.status
        self._recording: Recording | None = None
        self._stopping = locks.new_lock()
        self._running = locks.new_lock()
        self._sockets = contextlib.ExitStack()
        self._wakeup_writer: socket.socket | None = None
        if settings.trace_sink:
            try:
                self._recording = Recording(subject, settings.trace_sink)
            except OSError as error:
                text = f"rank {subject.endpoint.rank} will be missing from the trace: {error}"
                warnings.warn(text, RuntimeWarning, stacklevel=4)
        if self._answers or self._recording:
            try:
                self._start()
            except (OSError, RuntimeError, MemoryError):  # Out of descriptors, threads or memory.
                self._sockets.close()

    def stop(self) -> None:
        if not self._stopping.acquire(blocking=False):
            return
        if self._wakeup_writer is not None:
            # Not the listener: under gVisor, shutting that down wakes nobody.
            with contextlib.suppress(OSError):
                self._wakeup_writer.shutdown(socket.SHUT_RDWR)
            # A finalizer that closes the communicator may run on that very thread.
            if threading.get_ident() not in _own_threads:
                self._running.acquire()
        self._sockets.close()
        if self._recording is not None:
            self._recording.close()

    def _start(self) -> None:
        endpoint = self._subject.endpoint
        place = f"{os.geteuid()}-{self._subject.public_id}-{endpoint.rank}-of-{endpoint.size}"
        prefix = "tensorwire-status" if self._answers else "tensorwire-trace"
        keep = self._sockets.enter_context
        listener = keep(sockets.listen(f"{prefix}-{place}-{os.urandom(6).hex()}"))
        writer, wakeup = map(keep, sockets.pair())
        begun = Bell()
        # The thread inherits this mask, and so never takes a signal from the program's threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # Not a `threading.Thread`, so that a program which joins all its threads still ends.
            _thread.start_new_thread(self._run, (listener, wakeup, begun))
            self._wakeup_writer = writer
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # Its first steps need memory, which the program may be about to use up.
        begun.wait(_START_SECONDS)

    def _run(self, listener: socket.socket, wakeup: socket.socket, begun: Bell) -> None:
        # Taken here, so that `stop` never waits for a thread that died before its first line.
        with self._running:
            _own_threads.add(threading.get_ident())
            try:
                begun.ring()
                if not self._stopping.locked():
                    self._serve(listener, wakeup)
            finally:
                _own_threads.discard(threading.get_ident())

    def _serve(self, listener: socket.socket, wakeup: socket.socket) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        poller.register(wakeup, select.POLLIN)
        called = [(listener.fileno(), select.POLLIN)]
        while True:
            try:
                events = poller.poll(_SAVE_PERIOD_MS if self._recording else None)
                # The program may also have closed our descriptor, along with all others.
                if self._stopping.locked() or events not in ([], called):
                    return
                if self._recording is not None:
                    self._recording.save()
                if events:
                    self._answer(listener)
            except MemoryError:
                if self._stopping.locked():
                    return
                time.sleep(_SHORTAGE_PAUSE_SECONDS)

    def _answer(self, listener: socket.socket) -> None:
        try:
            with sockets.accept(listener) as caller:
                if self._answers and sockets.peer_process(caller)[1] == os.geteuid():
                    caller.settimeout(_SLOW_READER_SECONDS)
                    answer = json.dumps(report(self._subject, _own_threads)).encode()
                    caller.sendall(answer, socket.MSG_NOSIGNAL)
        except OSError as error:
            if sockets.out_of_descriptors(error):
                time.sleep(_SHORTAGE_PAUSE_SECONDS)
