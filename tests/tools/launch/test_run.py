"""`tensorwire run`, as a user's shell sees it."""

import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from support.children import DEADLINE, clean_environment, wait_until

RUN = [sys.executable, "-m", "tensorwire", "run"]
PRELUDE = "import json, os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"
FAMILY = """
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    plain = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(os.getpid(), os.getppid(), plain.pid, daemon.pid)
    time.sleep(600)
"""


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(code, *options, args=(), **popen):
        (tmp_path / "app.py").write_text(PRELUDE + textwrap.dedent(code))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*RUN, *options, *([] if "-m" in options else ["app.py"]), *args]
        settings = pipes | {"env": clean_environment(), "process_group": 0} | popen
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **settings))
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.kill()


def finish(process, text=None):
    out, err = process.communicate(text, timeout=DEADLINE)
    return process.returncode, out, err


def read_processes(job, lines):
    return [psutil.Process(int(pid)) for _ in range(lines) for pid in job.stdout.readline().split()]


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_ranks_get_torchruns_variables_and_their_own_arguments(launch):
    code = """
        import socket
        if rank == 0:
            socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        print(json.dumps([sys.argv[1:], {**os.environ}]))
    """
    args = ["-n", "9", "--help", "a b", "--", "$HOME", ""]
    status, out, _ = finish(launch(code, "-n", "3", args=args))
    ranks = sorted(map(json.loads, out.splitlines()), key=lambda item: item[1]["RANK"])
    assert status == 0 and [argv for argv, _ in ranks] == [args] * 3
    for rank, (_, env) in enumerate(ranks):
        assert env["RANK"] == env["LOCAL_RANK"] == env["ROLE_RANK"] == str(rank)
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "3" and env["GROUP_RANK"] == "0"
        assert env["TENSORWIRE_SECRET"] == ranks[0][1]["TENSORWIRE_SECRET"]


def test_a_module_and_an_executable_can_be_ranks(launch):
    job = launch("print(__name__, sys.argv[1:])", "-n", "2", "-m", "app", args=["-m"])
    assert finish(job) == (0, "__main__ ['-m']\n" * 2, "")
    command = [*RUN, "-n", "2", "--no-python", "printenv", "RANK"]
    assert sorted(subprocess.check_output(command, timeout=DEADLINE).split()) == [b"0", b"1"]


def test_the_secret_is_fresh_and_in_no_command_line(launch):
    code = "print(os.environ['TENSORWIRE_SECRET']); time.sleep(600)"
    jobs = [launch(code, "-n", "2") for _ in range(2)]
    secrets = [job.stdout.readline().strip() for job in jobs]
    assert len(secrets[0]) == 64 and secrets[0] != secrets[1]
    launcher = psutil.Process(jobs[0].pid)
    for process in (launcher, *launcher.children(recursive=True)):
        assert secrets[0] not in " ".join(process.cmdline())


@pytest.mark.parametrize("label", [False, True])
def test_lines_stay_whole(launch, label):
    code = """
        for i in range(300):
            print(rank, i, "x" * 50)
        print("oops", rank, file=sys.stderr)
    """
    _, out, err = finish(launch(code, "-n", "3", *["--label"] * label))
    for rank in range(3):
        start = f"[rank {rank}] " * label
        mine = [line for line in out.splitlines() if line.startswith(f"{start}{rank} ")]
        assert mine == [f"{start}{rank} {i} {'x' * 50}" for i in range(300)]
        assert f"{start}oops {rank}\n" in err


def test_a_prompt_shows_and_only_rank_0_reads_input(launch):
    job = launch("print(repr(input('name? ') if rank == 0 else sys.stdin.read()))", "-ln", "2")
    seen = ""
    while "[rank 0] name? " not in seen:
        seen += os.read(job.stdout.fileno(), 100).decode()
    out = seen + finish(job, "Ada\n")[1]
    assert "'Ada'\n" in out and "[rank 1] ''\n" in out


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    ],
)
def test_the_first_failure_is_named_and_ends_the_job(launch, failure, status, words):
    code = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        {failure} if rank == 1 else time.sleep(600)
    """
    message = f"tensorwire run: rank 1 failed first: it {words}\n"
    assert finish(launch(code, "-n", "3", "--grace", "0.2")) == (status, "", message)


def test_a_rank_that_only_lost_its_peer_is_not_blamed(launch):
    code = """
        import psutil, tensorwire as tw
        with tw.init() as comm:
            pids = comm.all_gather(os.getpid())
            if rank == 0:
                comm.recv(1)
        while psutil.pid_exists(pids[0]):
            time.sleep(0.01)
        sys.exit(7)
    """
    status, _, err = finish(launch(code, "-n", "2", "--grace", "60"))
    assert status == 7 and "PeerLostError" in err and "rank 1 failed first" in err


def test_a_stranger_cannot_shift_the_blame(launch):
    code = """
        import socket
        from tensorwire._bootstrap.mailbox import address
        if rank == 1:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                for junk in (b"1", b"", bytes(32), bytes(1000)) * 300:
                    sock.sendto(junk, address(os.environ["TENSORWIRE_JOB"]))
            sys.exit(7)
        sys.stdin.read()
        sys.exit(3)
    """
    job = launch(code, "-n", "2", "--keep-going")
    assert "rank 1 exited" in job.stderr.readline()
    assert finish(job)[0] == 7


def test_closed_standard_streams_do_no_harm(launch):
    code = "print(sys.stdin.read()); print(file=sys.stderr); sys.exit(7 * rank)"
    assert finish(launch(code, "-n", "2", preexec_fn=lambda: os.closerange(0, 3)))[0] == 7


def test_keep_going_lets_the_others_finish(launch):
    code = """
        if rank == 1:
            sys.exit(3)
        sys.stdin.read()
        time.sleep(1.5)  # Longer than they would otherwise be given.
        print("finished", rank)
    """
    job = launch(code, "-n", "2", "--keep-going", "--grace", "0")
    assert "rank 1 exited with status 3; keeping going" in job.stderr.readline()
    assert finish(job)[:2] == (3, "finished 0\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_whole_group_reaches_each_rank_once(launch, number):
    code = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
        print("ready")
        signal.sigwait([{number:d}])
        print("again" if signal.sigtimedwait([{number:d}], 0.2) else "once")
    """
    job = launch(code, "-n", "2", "--grace", "60")
    assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    os.killpg(job.pid, number)
    assert finish(job) == (128 + number, "once\n" * 2, "")


def test_a_second_ctrl_c_kills(launch):
    code = """
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"ignored\\n"))
        print("ready")
        time.sleep(600)
    """
    job = launch(code, "--grace", "600")
    for line in ("ready\n", "ignored\n"):
        assert job.stdout.readline() == line
        job.send_signal(signal.SIGINT)
    assert finish(job)[0] == 130


def test_ctrl_z_stops_and_resumes_the_ranks(launch):
    job = launch("print(os.getpid()); sys.stdin.read()")
    [rank] = read_processes(job, 1)
    job.send_signal(signal.SIGTSTP)
    for process in (rank, psutil.Process(job.pid)):
        wait_until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
    job.send_signal(signal.SIGCONT)
    assert finish(job)[0] == 0


def test_on_a_terminal_rank_0_reads_and_ctrl_c_interrupts(launch):
    code = """
        try:
            print("got", input(), sys.stdout.isatty())
            time.sleep(600)
        except KeyboardInterrupt:
            print("interrupted")
    """
    terminal, device = pty.openpty()
    job = launch(code, preexec_fn=lambda: os.login_tty(device), process_group=None)
    os.close(device)
    with open(terminal, "r+b", buffering=0) as screen:
        for keys, answer in ((b"hello\n", b"got hello True"), (b"\x03", b"interrupted")):
            screen.write(keys)
            while answer not in screen.readline():
                pass
        assert job.wait(DEADLINE) == 130


@pytest.mark.parametrize("ending", ["exit", "kill launcher", "kill group", "kill supervisor"])
def test_no_process_is_left_behind(launch, ending):
    job = launch(FAMILY, "-n", "2")
    processes = read_processes(job, 2)
    match ending:
        case "exit":
            for rank in processes[::4]:
                rank.send_signal(signal.SIGINT)
        case "kill launcher":
            job.kill()
        case "kill group":
            os.killpg(job.pid, signal.SIGKILL)
        case "kill supervisor":
            processes[1].kill()
    job.wait(DEADLINE)
    wait_until(lambda: all(map(gone, processes)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", "0", "app.py"], "-n"),
        (["-n", "2", "absent.py"], "no script 'absent.py'"),
        (["sh"], "--no-python"),
        (["--no-python", "absent"], "no executable"),
    ],
)
def test_bad_usage_starts_nothing(arguments, cause):
    env = clean_environment(COLUMNS=200, TERM="dumb")
    done = subprocess.run([*RUN, *arguments], capture_output=True, env=env, timeout=DEADLINE)
    assert done.returncode == 2 and cause in done.stderr.decode()


def test_the_keep_going_example():
    example = Path(__file__).parents[3] / "examples" / "keep_going.py"
    command = [*RUN, "--keep-going", "-n", "4", example]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 137 and "rank 3 was killed by SIGKILL; keeping going" in done.stderr
    assert done.stdout.splitlines() == [
        "rank 3 is lost; task 19 goes to another worker",
        f"20 tasks done, total {sum(task**2 for task in range(20))}",
        "3 of 4 ranks carry on: [0, 1, 2]",
    ]


@pytest.mark.parametrize("hard", [24, 200])
def test_a_soft_descriptor_limit_is_raised_and_a_hard_one_is_explained(launch, hard):
    def squeeze():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, hard))

    job = launch("", "-n", "12", preexec_fn=squeeze)
    status, _, err = finish(job)
    if hard == 200:
        assert (status, err) == (0, "")
    else:
        assert (
            status == 1 and "cannot start 12 ranks: too many open files: the launcher needs" in err
        )
