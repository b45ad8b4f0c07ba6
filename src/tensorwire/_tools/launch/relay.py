"""Copies a rank's output to ours, a whole line at a time and labelled on request."""

import contextlib
import os
import select
import threading
from collections.abc import Callable

from tensorwire._base import locks
from tensorwire._base.deadline import Deadline

_LINE_LIMIT = 1 << 20
_UNFINISHED_LINE_S = 0.5  # A prompt or a progress bar shows after this long without its newline.


class Relay:
    """Each stream has a thread, so a reader that stalls holds up the ranks but not the signals."""

    def __init__(self, streams: list[tuple[int, ...]], label: bool = False) -> None:
        self.streams = streams
        """The descriptors to relay. Those in one tuple share a pipe, which keeps their order."""
        self._label = label
        self._lock = locks.new_lock()
        self._threads: list[threading.Thread] = []
        self._announcer: threading.Thread | None = None
        self._unfinished: dict[int, bytes] = {}  # The label whose line each target has open.

    @classmethod
    def for_job(cls, size: int, label: bool) -> "Relay":
        """Without labels a terminal is left to the ranks, so that they know it for one."""
        streams = [stream for stream in (1, 2) if label or (size > 1 and not os.isatty(stream))]
        if len(streams) == 2 and os.path.sameopenfile(1, 2):
            return cls([(1, 2)], label)
        return cls([(stream,) for stream in streams], label)

    def follow(self, source: int, target: int, rank: int) -> None:
        label = f"[rank {rank}] ".encode() if self._label else b""
        self._start(lambda: self._copy(source, target, label))

    def announce(self, line: bytes) -> None:
        """Write a line of our own to standard error, in order, without waiting for its reader."""
        earlier = self._announcer

        def write() -> None:
            if earlier:
                earlier.join()
            with contextlib.suppress(OSError):
                os.write(2, line)

        try:
            self._announcer = self._start(write)
        except RuntimeError:  # Out of threads, which may be what the line is about.
            write()

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        if len(self._threads) > 2 * threading.active_count():  # Restarts leave finished ones.
            self._threads = [each for each in self._threads if each.is_alive()]
        self._threads.append(thread)
        return thread

    def busy(self, seconds: float) -> bool:
        """Wait a while for the streams to end, and say whether any is still being copied."""
        while self._threads:
            self._threads[-1].join(seconds)
            if self._threads[-1].is_alive():
                return True
            self._threads.pop()
        return False

    def _copy(self, source: int, target: int, label: bytes) -> None:
        poll = select.poll()
        poll.register(source, select.POLLIN)
        held, due = b"", Deadline(0)
        try:
            while True:
                quiet = held and not poll.poll(1000 * (due.left() or 0))
                if quiet or len(held) > _LINE_LIMIT:
                    self._write(target, label, held)
                    held = b""
                if not (data := os.read(source, 1 << 16)):
                    break
                fresh = not held
                lines, newline, held = (held + data).rpartition(b"\n")
                self._write(target, label, lines + newline)
                if fresh or newline:
                    due = Deadline(_UNFINISHED_LINE_S)
            unfinished = label and (held or self._unfinished.get(target) == label)
            self._write(target, label, held + b"\n" if unfinished else held)
        except OSError:  # Our reader has gone. Closing the source tells the rank so.
            pass
        finally:
            os.close(source)

    def _write(self, target: int, label: bytes, text: bytes) -> None:
        if not text:
            return
        with self._lock:
            unfinished = self._unfinished.pop(target, None)
            start = b"" if unfinished == label else b"\n" + label if unfinished else label
            if not text.endswith(b"\n"):
                self._unfinished[target] = label
            data = memoryview(start + text[:-1].replace(b"\n", b"\n" + label) + text[-1:])
            while data:
                try:
                    data = data[os.write(target, data) :]
                except BlockingIOError:
                    select.select([], [target], [])
