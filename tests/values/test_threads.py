"""A background thread that cannot begin is reported, and can be started later."""

import os
import threading

import pytest
from support.children import DEADLINE, Child, wait_until
from support.shortage import room_for

from tensorwire import _threads


def start_with_only_a_stack():
    _threads._START_SECONDS = 0.2
    calls, threads = [], len(os.listdir("/proc/self/task"))
    threading.Thread().start()  # Glibc keeps its stack for the next.
    wait_until(lambda: len(os.listdir("/proc/self/task")) == threads)
    first, second = (_threads.Daemon(name, lambda n=name: calls.append(n)) for name in "ab")
    with pytest.raises(MemoryError, match="new thread"), room_for(0):
        first.start()
    _threads._START_SECONDS = DEADLINE
    second.start()
    second.join()
    return calls


def test_a_thread_with_no_memory_for_its_first_frame_does_not_hang_its_starter():
    child = Child(start_with_only_a_stack)
    try:
        assert child.result() == ["b"]
    finally:
        child.close()
