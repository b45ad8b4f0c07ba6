"""`tensorwire status` on real jobs. Other jobs of this user may be running, and are ignored."""

import os
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest
from support.children import DEADLINE, Child, hear, tell, wait_until
from support.ranks import ranks
from support.status import status, status_json, until_blocked
from typer.testing import CliRunner

import tensorwire as tw
from tensorwire._comm.observe.survey import survey
from tensorwire._tools.cli import app

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")


def sockets_of(job):
    return re.findall(rb"@(tensorwire-status-\d+-%b\S+)" % job.encode(), socket_table())


def socket_table():
    return Path("/proc/net/unix").read_bytes()


class Job:
    """Started, and watched until `blocked` of its threads are waiting."""

    def __init__(self, tensorwire, size, code, blocked=None, env=None):
        self.process = tensorwire.start("run", "-n", size, tensorwire.script(code), env=env)
        wanted = size if blocked is None else blocked
        self.reports = wait_until(lambda: self._settled(size, wanted))
        self.ids = {report["job"] for report in self.reports}
        self.pids = {report["rank"]: report["pid"] for report in self.reports}

    def _settled(self, size, wanted):
        assert self.process.poll() is None, self.process.stderr.read()
        family = {one.pid for one in psutil.Process(self.process.pid).children(recursive=True)}
        reports = [rank.report for rank in survey(1) if rank.pid in family and rank.report]
        threads = {
            (report["pid"], operation["wait"]["thread"])
            for report in reports
            for operation in report["operations"]
            if operation["wait"]
        }
        return len(reports) >= size and len(threads) == wanted and reports

    def own(self, text):
        paragraphs = text.split("\n\n")
        return "\n".join(one for one in paragraphs if any(job in one for job in self.ids))

    def status(self, *options):
        return self.own(status(*options))

    def cycles(self):
        return re.findall(r"^(Deadlock|Possible deadlock) in .*: (.*)$", self.status(), re.M)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_it_shows_waits_messages_and_traffic_and_names_the_cycle(tensorwire, transport):
    code = """
        if rank == 0:
            comm.send(np.zeros((3, 5), "f4"), 1, 41)
            request = comm.irecv(tw.ANY, 99)
        comm.recv({0: 1, 1: 2, 2: 0, 3: 0}[rank], 7 + rank)
    """
    env = {"TENSORWIRE_TRANSPORT": transport.replace("shm", "auto")}
    job = Job(tensorwire, 4, code, env=env)
    result = tensorwire("status", "--timeout", 20)
    text = job.own(result.stdout)
    assert result.returncode == 0 and "(app.py, " in text and "4 ranks" in text
    _, zero, one, _, _ = re.split(r"\n  rank \d, pid ", text)
    assert zero.startswith(str(job.pids[0]))
    assert re.search(r"waiting \d+\.\d s at \S*app.py:9 to receive from rank 1 on tag 7\n", zero)
    assert "requests:\n      receive from any rank on tag 99" in zero
    assert f"rank 1 by {transport}: sent 1 message (60 B), received 0 messages (0 B)" in zero
    assert "from rank 0 on tag 41: float32 of shape (3, 5), 60 B" in one
    assert ": rank 0 -> rank 1 -> rank 2 -> rank 0\n" in text and text.count("Deadlock") == 1
    assert "rank 2 waits to receive from rank 0 on tag 9" in text and "rank 3 waits" not in text

    answer = status_json()
    cycle = [{"job": min(job.ids), "rank": rank} for rank in range(3)]
    assert {"cycle": cycle, "certain": True} in answer["deadlocks"]

    job.process.kill()
    wait_until(lambda: not sockets_of(*job.ids))
    assert job.status() == ""


PAIR = [("Deadlock", "rank 0 -> rank 1 -> rank 0")]
IDLE = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()\n"
CASES = {
    "sends past the budget": (2, 2, "comm.send(np.zeros(1 << 20), 1 - rank, 1)", PAIR),
    "itself": (1, 1, "comm.recv(tag=1)", [("Deadlock", "rank 0 -> rank 0")]),
    "a collective against a receive": (
        2,
        2,
        "comm.all_reduce(np.ones(3)) if rank else comm.recv(1, 1)",
        PAIR,
    ),
    "a barrier that one rank is late for": (
        3,
        2,
        "time.sleep(600 * (rank == 2)); comm.barrier()",
        [],
    ),
    "barriers of two groups": (2, 2, "comm.group([0, 1], str(rank)).barrier()", PAIR),
    "any rank of a group": (
        3,
        2,
        "time.sleep(600) if rank == 2 else comm.group([1, 0]).recv(tag=1)",
        PAIR,
    ),
    "any rank, while one runs": (3, 2, "time.sleep(600) if rank == 2 else comm.recv(tag=1)", []),
    "any rank, when one is lost": (
        3,
        2,
        "(comm.close(), tw.init(0, 1), time.sleep(600)) if rank == 2 else comm.recv(tag=1)",
        PAIR,
    ),
    "all of two": (
        3,
        2,
        "time.sleep(600 * (rank == 2)); tw.wait_all([comm.irecv(2, 1), comm.irecv(1 - rank, 1)])",
        PAIR,
    ),
    "one of two": (
        3,
        2,
        "time.sleep(600 * (rank == 2)); tw.wait_any([comm.irecv(2, 1), comm.irecv(1 - rank, 1)])",
        [],
    ),
    "two communicators": (2, 2, "[comm, tw.init(name='b')][rank].recv(1 - rank, 1)", PAIR),
    "beside another thread": (
        2,
        2,
        IDLE + "comm.recv(1 - rank, 1)",
        [("Possible deadlock", "rank 0 -> rank 1 -> rank 0")],
    ),
    "listeners beside a running program": (
        2,
        2,
        "threading.Thread(target=comm.recv, args=[1 - rank, 1]).start(); time.sleep(600)",
        [],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_cycle_is_named_only_when_no_rank_can_end_it(tensorwire, case):
    size, blocked, code, expected = CASES[case]
    job = Job(tensorwire, size, code, blocked, env={"TENSORWIRE_BUDGET": 0})
    assert job.cycles() == expected


def test_ranks_that_keep_timing_out_are_not_deadlocked(tensorwire):
    code = """
        request = comm.irecv(1 - rank)
        while True:
            try:
                request.wait(0.1)
            except TimeoutError:
                pass
    """
    job = Job(tensorwire, 2, code)
    assert job.cycles() == []


def test_a_root_whose_broadcast_is_being_taken_in_is_not_deadlocked(tensorwire):
    code = """
        x = np.zeros(1 << 30, "u1")
        comm.recv(0) if rank else comm.broadcast_into(x)
    """
    job = Job(tensorwire, 3, code, env={"TENSORWIRE_BUDGET": "1GiB"})
    assert job.cycles() == []


def test_a_stopped_rank_is_named_and_the_job_goes_on_undisturbed(tensorwire):
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: comm.send("late", 1, 1))
        print(comm.recv(1 - rank, 1))
        comm.send("reply", 0, 1) if rank else None
    """
    job = Job(tensorwire, 2, code)
    os.kill(job.pids[1], signal.SIGSTOP)
    wait_until(lambda: psutil.Process(job.pids[1]).status() == psutil.STATUS_STOPPED)
    text = job.status()
    assert f"rank 1, pid {job.pids[1]}\n    no answer: it is stopped" in text
    assert "receive from rank 1 on tag 1" in text and "eadlock" not in text
    os.kill(job.pids[1], signal.SIGCONT)
    os.kill(job.pids[0], signal.SIGUSR1)
    assert sorted(job.process.communicate(timeout=DEADLINE)[0].split()) == ["late", "reply"]
    assert job.process.returncode == 0


def test_a_rank_that_holds_the_gil_does_not_hang_it():
    def hold_the_gil():
        import ctypes

        with tw.init():
            tell()
            ctypes.PyDLL(None).sleep(600)

    child = Child(hold_the_gil)
    try:
        child.hear()
        silence = f"pid {child.pid}\n    no answer: it is busy"
        wait_until(lambda: silence in status("--timeout", "0.2"))
    finally:
        child.close()


def test_long_lists_are_cut_and_names_stay_text(tensorwire):
    code = """
        for tag in range(1500):
            comm.send(tag, 0, tag + 2)
        threading.Thread(target=comm.recv, args=[0, 1], name="a\\x1b[2J\\nb").start()
    """
    job = Job(tensorwire, 1, code)
    text = job.status()
    assert text.count(": an int") == 8 and "and 1,492 more" in text
    assert r"in thread a\x1b[2J\nb" in text
    assert job.status("--all").count(": an int") == 1000


def test_closing_forking_and_the_setting_leave_no_socket():
    def listeners():
        names = (one.laddr for one in psutil.Process().net_connections("unix"))
        return [name for name in names if "tensorwire-" in name]

    def live():
        with tw.init() as comm:
            counts = [len(listeners())]
            if not (pid := os.fork()):
                comm.close()
                os._exit(len(listeners()))
            counts.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            counts.append(sum(rank.pid == os.getpid() and bool(rank.report) for rank in survey(20)))
        counts.append(len(listeners()))
        os.environ["TENSORWIRE_STATUS"] = " Off "
        with tw.init():
            return [*counts, len(listeners())]

    child = Child(live)
    try:
        assert child.result() == [1, 0, 1, 0, 0]
    finally:
        child.close()


@needs_root
def test_users_see_only_their_own_jobs():
    def as_another_user(job):
        tw.init().close()  # Imports are done while the files can still be read.
        survey(1)
        os.setuid(NOBODY)
        with socket.socket(socket.AF_UNIX) as line, socket.socket(socket.AF_UNIX) as lookalike:
            line.connect(b"\0" + sockets_of(job)[0])
            lookalike.bind(f"\0tensorwire-status-0-{'a' * 12}-0-of-1-{os.getpid()}")
            lookalike.listen()
            with tw.init():
                tell((line.recv(100), [rank.pid for rank in survey(20)]))
                hear()

    with tw.init():
        job = next(rank.job for rank in survey(20) if rank.pid == os.getpid())
        child = Child(as_another_user, job)
        try:
            answer, seen = child.hear()
            assert answer == b"" and child.pid in seen and os.getpid() not in seen
            assert child.pid not in [rank.pid for rank in survey(1)]
        finally:
            child.close()


def test_job_chooses_by_id_name_script_or_process(tensorwire):
    code = """
        [comm, tw.init(name=os.environ["SECOND"])][rank].recv(1 - rank, 1)
    """
    name = f"second{os.getpid()}"
    job = Job(tensorwire, 2, code, env={"SECOND": name})
    reports = [rank.report for rank in survey(20) if rank.pid in job.pids.values()]
    both = {report["job"] for report in reports}
    (second,) = {report["job"] for report in reports if report["name"] == name}

    def chosen(wanted):
        return {rank["job"] for rank in status_json("--job", wanted)["ranks"]}

    for wanted in second, second[:9].upper(), name:
        assert chosen(wanted) == {second}
    for wanted in job.pids[1], job.process.pid:
        assert chosen(wanted) == both
    for wanted in "app.py", "app":
        assert chosen(wanted) >= both
    text = status("-j", name)
    assert text.count("Job ") == 1 and "Deadlock in jobs " in text  # It leads through the other.

    with tw.init(0, 1):
        answer = status_json("--job", os.getpid())
    assert len(answer["ranks"]) == 1 and answer["deadlocks"] == []

    result = tensorwire("status", "--timeout", 20, "--json", "--job", "no such job")
    assert (result.returncode, result.stdout) == (1, "")
    assert "'no such job'" in result.stderr and f"Job {second} (app.py, " in result.stderr
    assert CliRunner().invoke(app, ["status", "--job", ""]).exit_code == 2


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_bad_timeout_is_refused(seconds):
    result = CliRunner().invoke(app, ["status", "--timeout", seconds])
    assert result.exit_code == 2 and "--timeout" in result.output


def test_a_deadlock_in_torch_distributed_points_at_the_programs_lines(tensorwire):
    code = """
        import torch, tensorwire.torch, torch.distributed as dist
        dist.init_process_group("tensorwire")
        comm.close()
        dist.recv(torch.zeros(3), 0, tag=5) if rank else dist.all_reduce(torch.zeros(3))
    """
    job = Job(tensorwire, 2, code)
    text = job.status()
    assert "app.py:9 to receive from rank 0 on tag 5" in text
    assert re.search(r"app.py:9 to finish all_reduce.*, which needs rank 1", text)
    assert [cycle for _, cycle in job.cycles()] == ["rank 0 -> rank 1 -> rank 0"]


@ranks(2, paths=["shm"])
def test_a_group_of_all_is_named_only_beside_the_job_or_another(comm):
    everyone = comm.group([0, 1])
    if comm.rank == 1:
        return everyone.recv(0)
    until_blocked(pid := comm.side.pids[1])
    assert "in the group" not in status("--job", pid)
    comm.send("misdirected", 1)
    assert "in the group [0, 1]" in status("--job", pid)
    everyone.send(None, 1)
