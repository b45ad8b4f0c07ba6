"""Promises 5 and 9 for a real interpreter that exits, forks or is killed. The test is rank 1."""

import contextlib
import multiprocessing.popen_fork
import os
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest
from support.children import DEADLINE, clean_environment, wait_until
from support.ranks import LARGE, PATHS

import tensorwire as tw

pytestmark = pytest.mark.slow
PRELUDE = f"""
import os, sys, threading, time
import numpy as np
import tensorwire as tw
large = np.ones({LARGE}, "u1")
def join():
    return tw.init(0, 2, sys.argv[1], timeout={DEADLINE})
"""


class Script:
    def __init__(self, text, store, env):
        self.process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(text), store],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def line(self):
        return self.process.stdout.readline().strip()

    def end(self):
        """Its exit status, and what it wrote to stderr."""
        errors = self.process.communicate(timeout=DEADLINE / 2)[1]
        return self.process.returncode, errors


@pytest.fixture(params=PATHS)
def start(request, tmp_path, monkeypatch):
    """Start a script as rank 0. Returns it, and rank 1's communicator."""
    settings = PATHS[request.param] | {"TENSORWIRE_BUDGET": "0"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    store = f"file://{tmp_path}/store"
    with contextlib.ExitStack() as stack:

        def start(text):
            script = Script(text, store, clean_environment(**settings))
            stack.enter_context(script.process)
            stack.callback(script.process.kill)
            return script, stack.enter_context(tw.init(1, 2, store, timeout=DEADLINE))

        yield start


def test_an_exit_without_close_delivers_every_send(start):
    script, comm = start("""
        comm = join()
        comm.irecv()
        comm.isend(large, 1)
        comm.group([0, 1]).isend(large * 2, 1)
        for number in range(5000):
            comm.isend(number, 1)
        del comm
    """)
    wait_until(lambda: comm.lost)
    group = comm.group([0, 1])
    assert comm.recv(0).sum() == LARGE and group.recv(0).sum() == 2 * LARGE
    assert [comm.recv(0) for _ in range(5000)] == [*range(5000)]
    assert script.end() == (0, "")


def test_an_uncaught_exception_waits_one_second_and_warns(start):
    script, comm = start("""
        join().isend(large, 1, 7)
        raise KeyError("mine")
    """)
    status, errors = script.end()
    assert status == 1 and "KeyError: 'mine'" in errors
    assert "RuntimeWarning" in errors and "after 1 s" in errors and "rank 1 on tag 7" in errors
    with pytest.raises(tw.PeerLostError):
        comm.recv(0, 7)


def test_ctrl_c_ends_a_blocked_script_as_usual(start):
    script, comm = start("""
        comm = join()
        comm.sendrecv("blocking", 1, 1)
    """)
    comm.recv(0)
    script.process.send_signal(signal.SIGINT)
    status, errors = script.end()
    assert status == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n")


def test_daemon_threads_inside_calls_do_not_spoil_the_exit(start):
    script, _ = start("""
        comm = join()
        def persist(call, *args):
            while True:
                try:
                    call(*args)
                except tw.ClosedError:
                    pass
        calls = [(comm.recv,), (comm.recv_into, large.copy()), (comm.send, large, 1)]
        calls += [(comm.barrier,), (comm.irecv().wait,), (comm.sendrecv, large, 0, 0, 1)]
        for call in calls:
            threading.Thread(target=persist, args=call, daemon=True).start()
        while comm._pending()[1] < 5:
            time.sleep(0.01)
    """)
    assert script.end() == (0, "")


def test_a_multiprocessing_child_delivers_its_sends_when_it_returns(start):
    script, comm = start("""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: join().isend(large, 1))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """)
    wait_until(lambda: comm.lost)
    assert comm.recv(0).sum() == LARGE
    assert script.end() == (0, "")


FINALIZERS = {
    "thread": "threading.Thread(target=late(send)).start()",
    "executor": "ThreadPoolExecutor().submit(late(send))",
    "Finalize": "util.Finalize(None, send, exitpriority=-100)",
    "atexit": "atexit.register(send)",
    "weakref": "weakref.finalize(sys, send)",
}
# Python itself runs no exit handler in a child that it forked, until 3.12.4.
FORKS_RUN_ATEXIT = hasattr(multiprocessing.popen_fork, "atexit")
LAST_WORDS = """
import atexit, functools, multiprocessing, sys, threading, time, weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import util

def late(function):
    def run():
        while not threading._SHUTTING_DOWN:
            time.sleep(0.01)
        time.sleep(0.1)  # Only so that closing too early would show.
        function()
    return run

def rank(store, finalizers):
    def say(text):
        comm.send(text, 1)
        comm.isend(bytes({large}), 1, 1)

    def register(when):
        for name, code in finalizers.items():
            exec(code, globals(), {{"send": functools.partial(say, f"{{name}} {{when}}")}})

    register("before")
    import tensorwire as tw
    comm = tw.init(0, 2, store, timeout={deadline})
    register("after")

if __name__ == "__main__":
    arguments = sys.argv[1], {finalizers}
    if "{method}" == "script":
        sys.exit(rank(*arguments))
    if "{method}" == "fork":
        import tensorwire
    child = multiprocessing.get_context("{method}").Process(target=rank, args=arguments)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def run_file(path, text):
    """Script text that becomes a program in a file, which a spawned child can import."""
    path.write_text(text)
    return f"os.execv(sys.executable, [sys.executable, {str(path)!r}, sys.argv[1]])"


@pytest.mark.parametrize(
    ("start", "method"),
    [("shm", "script"), ("tcp", "fork"), ("shm", "fork"), ("tcp", "spawn"), ("shm", "forkserver")],
    indirect=["start"],
)
def test_threads_and_finalizers_still_communicate(start, method, tmp_path):
    finalizers = dict(FINALIZERS)
    if method.startswith("fork") and not FORKS_RUN_ATEXIT:
        del finalizers["atexit"], finalizers["weakref"]
    text = LAST_WORDS.format(large=LARGE, deadline=DEADLINE, finalizers=finalizers, method=method)
    script, comm = start(run_file(tmp_path / "program.py", text))
    expected = [f"{name} {when}" for name in finalizers for when in ("before", "after")]
    assert sorted(comm.recv(0) for _ in expected) == sorted(expected)
    wait_until(lambda: comm.lost)
    assert all(len(comm.recv(0, 1)) == LARGE for _ in expected)
    assert script.end() == (0, "")


@pytest.mark.parametrize("start", ["shm"], indirect=True)
@pytest.mark.parametrize(
    "text",
    [
        "import atexit; atexit.register(lambda: join().isend(large, 1))",
        """
        import multiprocessing
        def joins_late():
            threading.main_thread().join()
            join().isend(large, 1)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: threading.Thread(target=joins_late).start()
        )
        child.start()
        child.join()
        """,
    ],
    ids=["exit handler", "thread of a child"],
)
def test_a_communicator_made_during_the_exit_delivers_its_sends(start, text):
    script, comm = start(text)
    wait_until(lambda: comm.lost)
    assert comm.recv(0).sum() == LARGE
    assert script.end() == (0, "")


@pytest.mark.parametrize("start", ["shm"], indirect=True)
def test_a_multiprocessing_child_that_raises_waits_one_second(start):
    script, _ = start("""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (join().isend(large, 1), {}["mine"])
        )
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """)
    status, errors = script.end()
    assert status == 1 and "KeyError: 'mine'" in errors and "after 1 s" in errors


@pytest.mark.parametrize("start", ["shm"], indirect=True)
def test_a_child_forked_while_an_exception_is_handled_has_not_failed(start):
    script, _ = start("""
        import multiprocessing
        def work():
            join()._shut = print
        try:
            raise KeyError
        except KeyError:
            multiprocessing.get_context("fork").Process(target=work).start()
    """)
    assert script.line() == "False" and script.end() == (0, "")


@pytest.mark.parametrize("start", ["shm"], indirect=True)
@pytest.mark.parametrize("listen", ["threading.Thread(target=comm.recv).start()", "submit(comm)"])
def test_a_thread_in_a_call_does_not_keep_a_failed_child_alive(start, listen):
    script, _ = start(f"""
        import multiprocessing
        tw._base.lifetime._THREAD_GRACE_S = 0.1
        def submit(comm):
            from concurrent.futures import ThreadPoolExecutor
            ThreadPoolExecutor().submit(comm.recv)
        def fail():
            comm = join()
            {listen}
            sys.exit(3)
        child = multiprocessing.get_context("fork").Process(target=fail)
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """)
    status, errors = script.end()
    assert status == 3 and "was still running" in errors


@pytest.mark.parametrize("start", ["shm", "tcp"], indirect=True)
def test_a_parent_closes_before_it_waits_for_a_child_that_is_its_peer(start):
    script, _ = start("""
        import multiprocessing
        def serve():
            try:
                tw.init(1, 2, sys.argv[1], name="family").recv(0)
            except tw.PeerLostError:
                print("the parent left")
        multiprocessing.get_context("fork").Process(target=serve).start()
        tw.init(0, 2, sys.argv[1], name="family")
        join()
    """)
    assert script.process.communicate(timeout=DEADLINE / 2) == ("the parent left\n", "")


@pytest.mark.parametrize("start", ["shm"], indirect=True)
def test_an_error_in_closing_one_communicator_does_not_skip_the_next(start):
    script, _ = start("""
        import warnings
        warnings.simplefilter("error")
        tw.init(name="faulty")._shut = lambda failed: warnings.warn("the first", RuntimeWarning)
        join().isend(large, 1, 7)
        raise KeyError
    """)
    errors = script.end()[1]
    assert "the first" in errors and "rank 1 on tag 7" in errors


@pytest.mark.parametrize("threads", [True, False])
def test_dropping_an_adapter_neither_waits_nor_loses_a_send(start, threads):
    script, comm = start(f"""
        import _thread
        from tensorwire.lowlevel import close_when_dropped
        class Owner: pass
        def refuse(*_): raise RuntimeError("can't start new thread")
        owner, comm = Owner(), join()
        if not {threads}:
            _thread.start_new_thread = refuse
        close_when_dropped(comm, owner)
        comm.isend(large, 1)
        del owner, comm
        print("dropped", flush=True)
    """)
    assert script.line() == "dropped"
    wait_until(lambda: comm.lost)
    assert comm.recv(0).sum() == LARGE
    assert script.end() == (0, "")


def test_a_forked_child_is_refused_and_its_exit_harms_nothing(start):
    script, comm = start("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with join() as comm:
            request, group = comm.isend(large, 1), comm.group([0, 1])
            if os.fork() == 0:
                for call in (comm.recv, request.wait, lambda: group.send(1, 1), comm.barrier):
                    try:
                        call()
                    except tw.ClosedError as error:
                        assert "fork" in str(error)
                    else:
                        sys.exit("the child could use its parent's communicator")
                with tw.init(name="own") as own:
                    assert own.sendrecv(large, 0, 0).all()
                sys.exit()
            comm.send(os.wait()[1], 1, 1)
            group.send(comm.recv(1), 1)
    """)
    assert comm.recv(0, 1) == 0 and not comm.lost
    comm.send("still here", 0)
    assert comm.group([0, 1]).recv(0) == "still here" and comm.recv(0).sum() == LARGE
    assert script.end() == (0, "")


def test_a_forked_child_does_not_hide_its_parents_death(start):
    script, comm = start("""
        comm = join()
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """)
    assert script.line() == "forked"
    script.process.kill()
    with pytest.raises(tw.PeerLostError):
        comm.recv(0)
    script.end()


def test_a_killed_rank_leaves_nothing_behind(start):
    script, comm = start("""
        comm = join()
        comm.send(tw.empty(1 << 20), 1, copy=False)
        kept = tw.empty(1 << 20)
        comm.sendrecv(kept, 1, 1)
    """)
    comm.recv(0), comm.recv(0)
    process = psutil.Process(script.process.pid)
    assert not process.children(recursive=True)
    # Whatever has no name goes with the processes that hold it.
    with open(f"/proc/{process.pid}/maps") as maps:
        shared = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared and all("/memfd:" in line for line in shared)
    assert not [file for file in process.open_files() if "memfd:" not in file.path]
    for connection in process.net_connections("all"):
        assert connection.status != psutil.CONN_LISTEN
        assert connection.family != socket.AF_UNIX or not connection.laddr.startswith("/")
    process.kill()
    assert script.end() == (-signal.SIGKILL, "")
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.parametrize("path", PATHS)
def test_an_exit_tells_of_roots_that_disagreed_unnoticed(tmp_path, path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import tensorwire as tw
            comm = tw.init()
            group = comm.group([0, 1, 2])
            for rank, root in (0, 2), (1, 0):
                if comm.rank == rank:
                    group.gather("stray", root=root)
                comm.all_gather("after it")
        """)
    )
    done = subprocess.run(
        [sys.executable, "-m", "tensorwire", "run", "-n", "3", tmp_path / "script.py"],
        env=clean_environment(**PATHS[path]),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == 0
    assert "rank 1 made another call when rank 0 called gather(root=2)" in done.stderr
