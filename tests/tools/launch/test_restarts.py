"""`tensorwire run --restarts`, with ranks that do what the test tells them, one step at a time."""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

import psutil
import pytest
from support.children import DEADLINE, clean_environment, wait_until

import tensorwire as tw
from tensorwire._bootstrap import mailbox, restarts

RUN = [sys.executable, "-m", "tensorwire", "run"]
PUPPET = """
import os, signal, socket, subprocess, sys
from multiprocessing.connection import Connection
import tensorwire as tw
from tensorwire._bootstrap import mailbox
from tensorwire._bootstrap.restarts import is_replacement, note_drops, note_membership

def obey():
    sock = socket.socket(socket.AF_UNIX)
    sock.connect("control")
    test = Connection(sock.detach())
    test.send((os.getpid(), {**os.environ}, is_replacement()))
    while True:
        test.send(eval(test.recv()))

def fork():
    if not os.fork():
        obey()

obey()
"""
DISMISSAL = "tensorwire run: no member of the job is left to admit a replacement; ending "


class Puppet:
    """A process of the job, which evaluates what it is sent."""

    def __init__(self, connection):
        self.connection = connection
        pid, self.env, self.is_replacement = self.answer()
        self.process = psutil.Process(pid)

    def answer(self):
        assert self.connection.poll(DEADLINE), "the rank does not answer"
        return self.connection.recv()

    def do(self, expression):
        self.connection.send(expression)
        return self.answer()

    def exit(self, status, after="None"):
        """Returns once the supervisor has reaped it."""
        self.connection.send(f"{after}, os._exit({status})")
        wait_until(lambda: not self.process.is_running())


class Job:
    def __init__(self, folder, stack, size, options, popen):
        self._stack = stack
        (folder / "app.py").write_text(PUPPET)
        self._control = stack.enter_context(socket.socket(socket.AF_UNIX))
        with contextlib.chdir(folder):  # A socket's path must be short.
            self._control.bind("control")
        self._control.listen()
        self._control.settimeout(DEADLINE)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        settings = pipes | {"env": clean_environment(PYTHONWARNINGS="default")} | popen
        command = [*RUN, "-n", str(size), *options.split(), "app.py"]
        self.launcher = stack.enter_context(
            subprocess.Popen(command, cwd=folder, text=True, process_group=0, **settings)
        )
        stack.callback(self.launcher.kill)
        self.ranks = sorted((self.next() for _ in range(size)), key=lambda each: each.env["RANK"])
        self.supervisor = self.ranks[0].process.parent()

    def next(self):
        """The next process to start."""
        return Puppet(self._stack.enter_context(Connection(self._control.accept()[0].detach())))

    def fail(self, puppet, after="None"):
        puppet.exit(7, after)
        return self.next()

    def form(self):
        for rank in self.ranks:
            rank.do("note_membership()")
        return self.ranks

    def finish(self):
        out, err = self.launcher.communicate(timeout=DEADLINE)
        return self.launcher.returncode, out, err.splitlines()

    @contextlib.contextmanager
    def supervisor_stopped(self):
        self.supervisor.suspend()
        try:
            wait_until(lambda: self.supervisor.status() == psutil.STATUS_STOPPED)
            yield
        finally:
            self.supervisor.resume()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda size, options, **popen: Job(tmp_path, stack, size, options, popen)


def restarting(rank, used, limit, how="exited with status 7"):
    return f"tensorwire run: rank {rank} {how}; restarting it ({used} of {limit})"


def blaming(rank, status):
    return f"tensorwire run: rank {rank} failed first: it exited with status {status}"


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_only_the_failed_rank_starts_again_and_the_job_succeeds(start):
    job = start(2, "--restarts 5 --label")
    zero, one = job.ranks
    second = job.fail(one, after="print('unfinished', end='')")
    second.process.kill()
    third = job.next()
    changed = {name for name in one.env | third.env if one.env.get(name) != third.env.get(name)}
    assert changed == {"TORCHELASTIC_RESTART_COUNT", "TENSORWIRE_INCARNATION"}
    assert third.env["TORCHELASTIC_MAX_RESTARTS"] == "5"
    assert third.env["TENSORWIRE_PTRACER"] == str(job.supervisor.pid)
    new_zero = job.fail(zero)
    successors = (one, second, third, new_zero)
    assert [each.env["TORCHELASTIC_RESTART_COUNT"] for each in successors] == ["0", "1", "2", "1"]
    assert not any(each.is_replacement for each in successors)
    third.exit(0, after="print('out'), print('err', file=sys.stderr)")
    new_zero.exit(0)
    status, out, err = job.finish()
    assert (status, out) == (0, "[rank 1] unfinished\n[rank 1] out\n")
    err.remove("[rank 1] err")
    killed = restarting(1, 2, 5, "was killed by SIGKILL")
    assert err == [restarting(1, 1, 5), killed, restarting(0, 3, 5)]


def test_the_limit_counts_for_the_whole_job(start):
    job = start(2, "--restarts 1")
    job.fail(job.ranks[0])
    job.ranks[1].exit(3)
    assert job.finish() == (3, "", [restarting(0, 1, 1), blaming(1, 3)])


def test_keep_going_applies_once_the_restarts_are_used_up(start):
    job = start(2, "--restarts 1 --keep-going")
    job.fail(job.ranks[1]).exit(3)
    job.ranks[0].exit(0)
    going = "tensorwire run: rank 1 exited with status 3; keeping going"
    assert job.finish() == (3, "", [restarting(1, 1, 1), going, blaming(1, 3)])


def test_a_restarted_rank_gets_signals_and_is_not_restarted_when_they_end_it(start):
    job = start(1, "--restarts 5")
    rank = job.fail(job.ranks[0])
    rank.do("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])")
    job.launcher.send_signal(signal.SIGUSR1)
    assert rank.do("signal.sigwait([signal.SIGUSR1])") == signal.SIGUSR1
    job.launcher.send_signal(signal.SIGTSTP)
    for process in (rank.process, psutil.Process(job.launcher.pid)):
        wait_until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
    job.launcher.send_signal(signal.SIGCONT)
    assert rank.do("'awake'") == "awake"
    job.launcher.terminate()
    assert job.finish() == (143, "", [restarting(0, 1, 5)])


def test_a_restarted_rank_inherits_what_the_first_did(start):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    state = (
        "[str(signal.getsignal(number)) for number in signal.valid_signals()], "
        "signal.pthread_sigmask(signal.SIG_BLOCK, []), len(os.listdir('/proc/self/fd')), "
        "os.getpgrp(), os.getppid()"
    )
    job = start(2, "--restarts 2", preexec_fn=nohup)
    before = job.ranks[0].do(state)
    zero, one = map(job.fail, job.ranks)
    assert zero.do(state) == before
    assert zero.do("signal.getsignal(signal.SIGHUP)") == signal.SIG_IGN
    job.launcher.stdin.write("Ada\n")
    job.launcher.stdin.flush()
    assert (one.do("sys.stdin.read()"), zero.do("input()")) == ("", "Ada")


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_no_process_is_left_behind(start, victim):
    daemon = "subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    job = start(1, "--restarts 1")
    orphan = psutil.Process(job.ranks[0].do(daemon))
    rank = job.fail(job.ranks[0])
    processes = [orphan, rank.process, psutil.Process(rank.do(daemon))]
    assert not any(map(gone, processes))
    getattr(job, victim).kill()
    wait_until(lambda: all(map(gone, processes)))


def test_a_reader_that_stalls_holds_up_neither_restarts_nor_signals(start):
    reader, writer = os.pipe()
    with open(reader), open(writer):
        while select.select([], [writer], [], 0)[1]:
            os.write(writer, bytes(4096))
        job = start(1, "--restarts 2", stderr=writer)
        job.fail(job.fail(job.ranks[0]))
        job.launcher.terminate()
        assert job.launcher.wait(DEADLINE) == 143


def run_in_few_descriptors(script, count):
    command = [*RUN, "--label", "--restarts", str(count), "--no-python", "sh", "-c", script]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=clean_environment(),
        timeout=DEADLINE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )


def test_hundreds_of_restarts_leak_no_descriptors():
    script = "echo $TORCHELASTIC_RESTART_COUNT; test $TORCHELASTIC_RESTART_COUNT = 400"
    done = run_in_few_descriptors(script, 400)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == sorted(f"[rank 0] {i}" for i in range(401))
    failed = "exited with status 1"
    assert done.stderr.splitlines() == [restarting(0, i + 1, 400, failed) for i in range(400)]


def test_a_restart_that_cannot_be_made_leaves_the_failure():
    done = run_in_few_descriptors("sleep 600 & exit 7", 400)  # Each `sleep` holds two pipes open.
    *_, reason, blame = done.stderr.splitlines()
    assert "cannot restart rank 0: too many open files" in reason
    assert (done.returncode, blame) == (7, blaming(0, 7))


def test_a_note_counts_even_if_its_sender_has_died_before_it_is_read(start):
    job = start(2, "--restarts 1")
    with job.supervisor_stopped():
        job.ranks[1].connection.send("note_membership(), os._exit(7)")
        wait_until(lambda: gone(job.ranks[1].process))
    assert job.next().is_replacement


def test_an_admitted_replacement_is_a_member_like_any_other(start):
    job = start(2, "--restarts 2")
    zero, one = job.form()
    one = job.fail(one)
    one.do("os.environ.update(RANK='0'), note_membership()")  # As a program may, for torch.
    assert one.do("is_replacement()") and not zero.do("is_replacement()")
    zero = job.fail(zero)
    zero.do("note_membership()")
    one.exit(0)
    zero.exit(0, after="print('finished')")
    assert job.finish() == (0, "finished\n", [restarting(1, 1, 2), restarting(0, 2, 2)])


@pytest.mark.parametrize("status", [0, 3])
def test_replacements_that_nobody_can_admit_are_ended(start, status):
    job = start(3, "--restarts 9 --grace 0.1")
    zero, *others = job.form()
    waiting = [job.fail(rank) for rank in others]
    waiting[0].do("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    zero.exit(status, after="note_drops(2)")
    lines = [restarting(1, 1, 9), restarting(2, 2, 9), DISMISSAL + "rank 1, rank 2"]
    assert job.finish() == (status, "", lines + [blaming(0, 3)] * bool(status))
    assert all(gone(each.process) for each in waiting)


def test_a_failure_counts_if_the_job_never_regrouped_after_it(start):
    job = start(3, "--restarts 9")
    zero, one, two = job.form()
    job.fail(one)
    zero.do("note_drops(1)")
    job.fail(job.fail(two))
    zero.exit(0)
    status, _, err = job.finish()
    assert status != 0 and err[-2:] == [DISMISSAL + "rank 1, rank 2", blaming(2, status)]


def test_an_earlier_failure_without_a_restart_outlasts_a_dismissal(start):
    job = start(3, "--restarts 1 --keep-going")
    zero, one, two = job.form()
    job.fail(one)
    two.exit(3)
    zero.exit(0, after="note_drops(2)")
    status, _, err = job.finish()
    assert status == 3 and err[-2:] == [DISMISSAL + "rank 1", blaming(2, 3)]


def test_no_replacement_starts_when_all_members_fail_at_once(start):
    job = start(2, "--restarts 9")
    ranks = job.form()
    with job.supervisor_stopped():
        for rank in ranks:
            rank.connection.send("os._exit(7)")
        wait_until(lambda: all(gone(rank.process) for rank in ranks))
    status, _, err = job.finish()
    assert status == 7 and err in ([blaming(0, 7)], [blaming(1, 7)])


def test_a_late_note_does_not_make_a_member_of_the_successor(start):
    job = start(2, "--restarts 1")
    zero, one = job.form()
    one.do("fork()")
    left_behind = job.next()
    job.fail(one)
    left_behind.do("note_membership()")
    zero.exit(0, after="note_drops(1)")
    assert job.finish() == (0, "", [restarting(1, 1, 1), DISMISSAL + "rank 1"])


def test_a_lost_peer_does_not_excuse_the_successor(start):
    job = start(2, "--restarts 1 --keep-going")
    zero, one = job.ranks
    job.fail(one, after="mailbox.post(mailbox.Subject.LOST_A_PEER)").exit(3)
    zero.exit(4)
    assert job.finish()[0] == 3


def test_a_job_inside_a_replacement_starts_afresh(start):
    job = start(2, "--restarts 1")
    zero, one = job.form()
    one = job.fail(one)
    inner = "print(note_membership() or is_replacement(), os.environ['TORCHELASTIC_RESTART_COUNT'])"
    script = f"import os; from tensorwire._bootstrap.restarts import *; {inner}"
    command = [*RUN, "--no-python", sys.executable, "-c", script]
    assert one.is_replacement
    assert one.do(f"subprocess.check_output({command})") == b"False 0\n"
    assert one.do("tw.spawn(lambda: note_membership() or is_replacement(), 2)") == [False] * 2
    zero.exit(0, after="note_drops(1)")
    assert job.finish() == (0, "", [restarting(1, 1, 1), DISMISSAL + "rank 1"])


def test_notes_of_256_ranks_wait_for_room_in_the_mailbox():
    def crowd():
        job = os.environ["TENSORWIRE_JOB"] = os.urandom(16).hex()
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.bind(mailbox.address(job))
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as filler:
                filler.connect(mailbox.address(job))
                with contextlib.suppress(BlockingIOError):
                    while True:
                        filler.send(b"junk", socket.MSG_DONTWAIT)
            for rank in range(256):
                if not os.fork():
                    os.environ["TENSORWIRE_INCARNATION"] = f"{rank}.0"
                    restarts.note_membership()
                    os._exit(0)
            select.select([], [], [], 1.5)  # A supervisor that is slower than one attempt to post.
            notes = set()
            while len(notes - {None}) < 256:
                notes.add(mailbox.open_note(job, sock.recv(mailbox.NOTE_LIMIT)))
            return notes - {None}

    [notes] = tw.spawn(crowd, 1, timeout=DEADLINE)
    assert notes == {(mailbox.Subject.IS_A_MEMBER, f"{rank}.0") for rank in range(256)}


@pytest.mark.parametrize("job", ["", "one whose launcher has gone"])
def test_without_a_launcher_there_is_nothing_to_tell(monkeypatch, job):
    monkeypatch.setenv("TENSORWIRE_JOB", job)
    monkeypatch.setenv("TENSORWIRE_INCARNATION", "0.0")
    restarts.note_membership()
    assert not restarts.is_replacement()
