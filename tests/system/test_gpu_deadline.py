"""The deadline of the tests in `tests/system/gpu`, which needs no GPU itself."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from support.children import wait_until
from system.gpu.deadline import BoundedForker


def hang(place, folder):
    (folder / str(os.getpid())).touch()
    os.kill(os.getpid(), signal.SIGSTOP)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_hung_ranks_are_killed_and_no_more_start(tmp_path):
    with contextlib.closing(BoundedForker()) as forker:
        assert forker.run(2, rank_of, tmp_path) == [0, 1]
        forker.deadline = time.monotonic() + 1
        with pytest.raises(pytest.fail.Exception, match="killed after"):
            forker.run(2, hang, tmp_path)
        wait_until(lambda: all(is_gone(int(file.name)) for file in tmp_path.iterdir()))
        with pytest.raises(pytest.fail.Exception, match="used all their time"):
            forker.run(2, rank_of, tmp_path)


def rank_of(place, folder):
    """It notes the forker too, which must not outlive the deadline either."""
    (folder / str(os.getppid())).touch()
    return place.rank
