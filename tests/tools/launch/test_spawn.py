"""`tw.spawn`."""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
from support.children import DEADLINE, Child, wait_until
from support.meshes import finish, in_thread

import tensorwire as tw


def rank():
    return int(os.environ["RANK"])


@dataclass
class Report:
    rank: int
    data: np.ndarray


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_results_come_in_rank_order():
    scale = 3
    reports = tw.spawn(
        lambda count: Report(rank(), np.full(count, rank() * scale + int(os.environ["OFFSET"]))),
        4,
        args=[1 << 20],
        env={"OFFSET": "1"},
    )
    assert [type(report) for report in reports] == [Report] * 4
    assert [(r.rank, r.data.sum() >> 20) for r in reports] == [(0, 1), (1, 4), (2, 7), (3, 10)]


def test_a_function_gets_a_communicator_or_makes_its_own():
    def given(comm, text, repeat=2):
        return comm.all_gather(text * repeat + str(comm.rank))

    def own(text="unused"):
        with tw.init() as comm:
            return comm.rank, comm.size

    assert tw.spawn(given, 2, args=("a",)) == [["aa0", "aa1"]] * 2
    assert tw.spawn(own, 2) == [(0, 2), (1, 2)]


def test_a_script_needs_no_main_guard_and_no_file():
    code = "import tensorwire as tw\nk = 5\nprint(tw.spawn(lambda: print('hi') or k, 2))"
    out = subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE)
    assert out == b"hi\nhi\n[5, 5]\n"


def test_a_caller_whose_standard_streams_are_closed():
    def daemon():
        os.closerange(0, 3)
        return tw.spawn(lambda: os.write(1, b"not a result") and rank(), 2)

    with contextlib.closing(Child(daemon)) as caller:
        assert caller.result() == [0, 1]


def test_jobs_can_run_at_once_and_nest():
    def outer(comm):
        return tw.spawn(lambda inner: inner.size, 2 + comm.rank)

    assert finish([in_thread(tw.spawn, outer, 2) for _ in range(2)]) == [[[2] * 2, [3] * 3]] * 2


def test_ranks_draw_different_random_numbers():
    pytest.importorskip("torch")

    def draw():
        import random

        import torch

        return random.random(), np.random.rand(), torch.rand(4).sum().item()

    assert all(one != other for one, other in zip(*tw.spawn(draw, 2), strict=True))


def test_the_first_failure_is_raised_with_its_rank_and_traceback():
    def fail_on_rank_1(comm):
        if comm.rank == 1:
            raise KeyError("the cause")
        comm.recv(1) if comm.rank == 0 else time.sleep(600)

    with pytest.raises(KeyError, match="the cause") as caught:
        tw.spawn(fail_on_rank_1, 3)
    text = "".join(traceback.format_exception(caught.value))
    assert "in rank 1" in text and 'raise KeyError("the cause")' in text


def fail_unpicklably():
    raise ValueError("held a lock", threading.Lock())


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(0), "rank 1 exited with status 0 before it returned"),
        (lambda: sys.exit(4), "(?s)rank 1 failed.*SystemExit: 4"),
        (fail_unpicklably, "(?s)rank 1 failed.*held a lock"),
    ],
)
def test_a_rank_that_ends_without_an_exception_to_raise_is_named(ending, words):
    with pytest.raises(tw.Error, match=words):
        tw.spawn(lambda: rank() and ending(), 2)


def test_keep_going_returns_failures_in_place():
    first, second, third = tw.spawn(lambda: 2 // (rank() - 1), 3, keep_going=True)
    assert (first, type(second), third) == (-2, ZeroDivisionError, 2)


def test_a_timeout_ends_the_job():
    with pytest.raises(tw.TimeoutError, match=r"after 0\.5 s: no result from rank 0, 1"):
        tw.spawn(lambda: time.sleep(600), 2, timeout=0.5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(tmp_path, number):
    def stay():
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / str(os.getpid())).touch()
        (tmp_path / str(helper.pid)).touch()
        time.sleep(600)

    def call():
        try:
            tw.spawn(stay, 2)
        except KeyboardInterrupt:
            return psutil.Process().children()

    with contextlib.closing(Child(call)) as caller:
        wait_until(lambda: len(os.listdir(tmp_path)) == 4)
        caller.process.send_signal(number)
        assert number == signal.SIGKILL or caller.result() == []
        wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in os.listdir(tmp_path)))


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"fn": 3}, TypeError, "callable"),
        ({"fn": lambda a, b: None}, TypeError, r"fn\(comm, \*args\)"),
        ({"n": 0}, ValueError, "at least 1"),
        ({"n": 2.0}, TypeError, "must be an int"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"env": {"A": 1}}, TypeError, "must be str"),
        ({"fn": print, "args": [threading.Lock()]}, TypeError, "cannot send"),
    ],
)
def test_bad_arguments_start_nothing(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        tw.spawn(**{"fn": rank, "n": 2} | arguments)


def test_the_communicator_outlives_the_function_for_threads_and_exit_handlers(tmp_path):
    def work(comm):
        def last_words():
            threading.main_thread().join()
            (tmp_path / f"thread-{comm.rank}").write_text(str(comm.all_gather(comm.rank)))

        def handler():
            (tmp_path / f"handler-{comm.rank}").write_text(str(comm.all_gather(comm.rank)))

        tw._base.lifetime._THREAD_GRACE_S = DEADLINE
        threading.Thread(target=last_words).start()
        atexit.register(handler)

    tw.spawn(work, 2, timeout=DEADLINE)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[0, 1]"] * 4


def test_a_thread_that_runs_until_the_communicator_closes_does_not_hold_up_the_job(capfd):
    def work(comm):
        def listen():
            with contextlib.suppress(tw.ClosedError, tw.PeerLostError):
                comm.recv(timeout=None)

        tw._base.lifetime._THREAD_GRACE_S = 0.1
        threading.Thread(target=listen, name="listener").start()
        return comm.rank

    assert tw.spawn(work, 2, timeout=DEADLINE) == [0, 1]
    assert "'listener' was still running" in capfd.readouterr().err
