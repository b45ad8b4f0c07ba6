"""Starting our background threads and waiting for them, in a shortage or a stall."""

import contextlib
import contextvars
import ctypes
import itertools
import os
import signal
import threading
import time

import pytest
from support.children import DEADLINE, Child, wait_until
from support.shortage import room_for

from tensorwire._base import threads
from tensorwire._values.staging import worker


def in_child(function):
    with contextlib.closing(Child(function)) as child:
        return child.result()


def start_with_only_a_stack():
    threads._START_SECONDS = 0.2
    calls, before = [], len(os.listdir("/proc/self/task"))
    threading.Thread().start()  # Glibc keeps its stack for the next.
    wait_until(lambda: len(os.listdir("/proc/self/task")) == before)
    first, second = (threads.Daemon(name, lambda n=name: calls.append(n)) for name in "ab")
    with pytest.raises(MemoryError, match="new thread"), room_for(0):
        first.start()
    threads._START_SECONDS = DEADLINE
    second.start()
    second.join()
    return calls


def test_a_thread_with_no_memory_for_its_first_frame_does_not_hang_its_starter():
    assert in_child(start_with_only_a_stack) == ["b"]


class Stalled(threads.Daemon):
    def run(self):
        time.sleep(0.01)  # Its starter is waiting by now.
        ctypes.PyDLL(None).sleep(4)  # This holds the GIL.
        time.sleep(0.01)
        super().run()


def start_through_a_stall():
    threads._START_SECONDS, calls = 3, []
    thread = Stalled("stalled", lambda: calls.append("ran"))
    thread.start()
    thread.join()
    return calls


@pytest.mark.slow
def test_a_stall_during_a_start_is_not_taken_for_a_shortage():
    assert in_child(start_through_a_stall) == ["ran"]


def wait_through_a_slow_handler():
    def endless(is_off):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        yield from itertools.repeat(worker.Wait.GPU)

    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.5))
    return worker.run(endless, 0.2)


def test_a_wait_times_out_though_a_signal_was_handled_past_its_deadline():
    assert in_child(wait_through_a_slow_handler) is False


def test_our_threads_take_no_context_from_whoever_starts_them():
    setting, seen = contextvars.ContextVar("setting", default="unset"), []
    setting.set("set")
    thread = threads.Daemon("test", lambda: seen.append(setting.get()))
    thread.start()
    thread.join()
    assert seen == ["unset"]
