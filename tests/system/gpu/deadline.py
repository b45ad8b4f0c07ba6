"""Time on a GPU is scarce, so the tests there share one deadline, whatever hangs."""

import contextlib
import time

import pytest
from support.forker import Forker
from support.ranks import in_thread

# With the benchmark's 150 s, that fits in 8 minutes.
ALL_SECONDS, EACH_SECONDS = 260, 60


class BoundedForker:
    """A `Forker` that kills ranks which overrun, and starts no more once all the time is used."""

    def __init__(self, *modules, all_seconds=ALL_SECONDS, each_seconds=EACH_SECONDS):
        self._modules, self._each_seconds = modules, each_seconds
        self.deadline = time.monotonic() + all_seconds
        self._stack, self._forker = contextlib.ExitStack(), None

    def close(self):
        """Kills the process group that all the ranks are in."""
        self._forker = None
        self._stack.close()

    def run(self, *args, **options):
        seconds = min(self._each_seconds, self.deadline - time.monotonic())
        if seconds <= 0:
            pytest.fail("not run: the GPU tests have used all their time", pytrace=False)
        self._forker = self._forker or self._stack.enter_context(Forker(*self._modules))
        # On a thread, since even a killed rank may stay in the driver and keep its pipes open.
        try:
            return in_thread(self._forker.run, *args, **options).result(seconds)
        except TimeoutError:
            self.close()
        pytest.fail(f"the ranks were killed after {seconds:.0f} s", pytrace=False)
