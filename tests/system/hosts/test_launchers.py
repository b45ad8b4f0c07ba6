"""Jobs under the real torchrun, mpirun and srun, across two test hosts."""

import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import textwrap

import pytest
from support import exchange
from support.children import DEADLINE, wait_until
from support.hosts import SECRET
from support.programs import need
from support.slurm import start_slurm

pytestmark = pytest.mark.slow
PROGRAM = [sys.executable, exchange.__file__]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TWO_BY_TWO = ["host0", "host0", "host1", "host1"]
CAPTURE = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}


def check(launchers, placement):
    lines = []
    for launcher in launchers:
        lines += launcher.communicate(timeout=DEADLINE)[0].splitlines()
        assert launcher.returncode == 0
    reports = [json.loads(line[7:]) for line in lines if line.startswith("report ")]
    reports.sort(key=lambda report: report["rank"])
    assert [report["host"] for report in reports] == placement
    assert [report["via"] for report in reports] == exchange.transports_for(placement)


def test_torchrun_on_two_nodes_needs_no_setting(network):
    pytest.importorskip("torch")
    hosts = network(2).hosts
    torchrun = [*TORCHRUN, "--nnodes=2", "--master-addr=host0", "--master-port=29500"]
    agents = [
        host.popen([*torchrun, f"--node-rank={node}", exchange.__file__], **CAPTURE)
        for node, host in enumerate(hosts)
    ]
    check(agents, TWO_BY_TWO)


def test_torchrun_restarts_a_job_that_crashed_while_joining(network, tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "crash_once.py"
    script.write_text(
        textwrap.dedent(f"""\
            import os, runpy
            from tensorwire._bootstrap.leader import Leader

            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                Leader._objection = lambda *_: os._exit(1)  # Its entry stays in the agent's store.
            runpy.run_path({exchange.__file__!r}, run_name="__main__")
        """)
    )
    [host] = network(1).hosts
    torchrun = [*TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=host0", "--max-restarts=1"]
    check([host.popen([*torchrun, script], **CAPTURE)], ["host0"] * 2)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_killed_job_leaves_nothing_on_its_host(network, tmp_path, transport):
    script, scratch = tmp_path / "job.py", tmp_path / "scratch"
    scratch.mkdir()
    script.write_text(
        textwrap.dedent("""\
            import tensorwire as tw

            comm = tw.init()
            comm.all_gather(tw.empty(1 << 20, "u1"))
            print("joined")
            tw.init(name="never complete") if comm.rank < 2 else comm.recv(0)
        """)
    )
    [host] = network(1).hosts
    env = {"TMPDIR": scratch, "XDG_RUNTIME_DIR": scratch, "TENSORWIRE_TRANSPORT": transport}
    job = host.popen([sys.executable, "-m", "tensorwire", "run", "-n3", script], env, **CAPTURE)
    assert [job.stdout.readline() for _ in range(3)] == ["joined\n"] * 3
    listeners = wait_until(lambda: host.shell("ss -Hltn").splitlines())
    assert all(line.split()[3].startswith("127.0.0.1:") for line in listeners)
    job.kill()
    wait_until(lambda: not host.processes())
    assert host.shell("ss -Ha --unix; ss -Hltn; ls -A /dev/shm") == ""
    assert list(scratch.iterdir()) == []


@pytest.fixture(params=["openmpi", "mpich"])
def mpirun(request, network, tmp_path):
    """Starts mpirun on host0, with a stand-in for ssh that enters the other test host."""
    [program] = need(f"mpirun.{request.param}")
    hosts = network(2).hosts
    shell = tmp_path / "enter-host"
    cases = "\n".join(f"{host.name}) enter='{' '.join(host.prefix)}';;" for host in hosts)
    shell.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f'case $1 in\n{cases}\nesac\nshift\nunset $SSH_DROPS\nexec $enter sh -c "$*"\n'
    )
    shell.chmod(0o755)

    def start(slots, variables, before=(), rank=PROGRAM):
        if request.param == "openmpi":
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            options += ["--mca", "plm_rsh_agent", shell, "--mca", "rtc", "^hwloc", "--host", slots]
            options += [word for name in variables for word in ("-x", name)]
        else:
            options = ["-launcher", "ssh", "-launcher-exec", shell, "-hosts", slots]
        count = sum(int(slot.split(":")[1]) for slot in slots.split(","))
        env = variables | {"TMPDIR": tmp_path}
        return hosts[0].popen([*before, program, *options, "-n", count, *rank], env, **CAPTURE)

    return start


def test_mpirun_on_one_host_needs_no_setting_and_jobs_stay_apart(mpirun):
    for job in [mpirun("host0:2", {}) for _ in range(2)]:
        check([job], ["host0"] * 2)


def test_mpirun_on_two_hosts(mpirun):
    variables = {"TENSORWIRE_STORE": "tcp://host0:29400", "TENSORWIRE_SECRET": SECRET}
    check([mpirun("host0:2,host1:2", variables)], TWO_BY_TWO)


def test_replacement_in_front_of_mpirun_reaches_another_host(mpirun):
    code = "import os, sys; os.write(1, b'%d ' % ('_AfterTorch' in str(sys.meta_path)))"
    before = [sys.executable, "-m", "tensorwire", "exec", "--replace-gloo", "--"]
    job = mpirun(
        "host0:1,host1:1", {"SSH_DROPS": "PYTHONPATH"}, before, [sys.executable, "-c", code]
    )
    assert job.communicate(timeout=DEADLINE)[0].split() == ["1", "1"]


def test_slurm(network, tmp_path):
    srun, sbatch = need("srun", "sbatch")
    hosts = network(2).hosts
    env = start_slurm(hosts, tmp_path)
    check([hosts[0].popen([srun, "-w", "host1", "-n2", *PROGRAM], env, **CAPTURE)], ["host1"] * 2)
    secret = env | {"TENSORWIRE_SECRET": SECRET}
    check([hosts[0].popen([srun, "-N2", "-n4", *PROGRAM], secret, **CAPTURE)], TWO_BY_TWO)
    output = tmp_path / "batch.out"
    hosts[0].popen([sbatch, "-n2", "-o", output, "--wrap", " ".join(PROGRAM)], env)
    wait_until(lambda: output.exists() and output.read_text())
    assert '"via": ["self"]' in output.read_text()  # Without srun, the script is alone.


def test_a_script_at_a_slurm_prompt_is_alone_and_real_steps_are_not(network, tmp_path):
    srun, salloc, setsid = need("srun", "salloc", "setsid")
    host = (hosts := network(2).hosts)[0]
    env = start_slurm(hosts, tmp_path)
    (script := tmp_path / "size.py").write_text(
        "import sys, tensorwire as tw\n"
        "with tw.init(timeout=20) as comm:\n"
        "    if comm.rank == 0:\n"
        f"        open(f'{tmp_path}/{{sys.argv[1]}}.size', 'w').write(str(comm.size))\n"
    )
    size = shlex.join([sys.executable, str(script)])

    def on_a_terminal(command, *lines):
        ours, theirs = pty.openpty()
        with open(ours, "wb", buffering=0) as keyboard, open(theirs) as terminal:
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
            process = host.popen([setsid, "--ctty", "--wait", *command], env, **streams)
            if lines:  # Whatever is typed before srun has set up the terminal may be lost.
                shown = b""
                while not re.search(rb"(\$|#|>>>) $", shown):
                    assert select.select([ours], [], [], DEADLINE)[0], shown
                    shown += os.read(ours, 4096)
                keyboard.write("; ".join(lines).encode() + b"\n")
            process.wait(DEADLINE)

    shell, with_pty = ["bash", "--norc", "--noediting"], [srun, "-n2", "--pty"]
    on_a_terminal(
        [*with_pty, *shell],
        f"{size} prompt",
        f"sh -c '{size} wrapped; true'",
        f"srun --overlap -n2 {size} step-from-prompt",
        f"sbatch -n2 -o /dev/null --wrap '{size} batch; srun {size} step-from-batch'",
        "exit",
    )
    wait_until((tmp_path / "step-from-batch.size").exists)
    on_a_terminal([*with_pty, "--mpi=pmi2", "sh"], f"{size} pmi2", "exit")
    run_script = f"import sys; sys.argv[1:] = ['python']; exec(open({str(script)!r}).read())"
    on_a_terminal([*with_pty, sys.executable], run_script, "exit()")
    on_a_terminal([salloc, "-n2", *shell], f"{size} salloc", "exit")
    on_a_terminal([*with_pty, "bash", "-c", f"timeout 60 {size} step-on-terminal; true"])
    assert {path.stem: path.read_text() for path in tmp_path.glob("*.size")} == {
        **dict.fromkeys(["prompt", "wrapped", "batch", "pmi2", "python", "salloc"], "1"),
        **dict.fromkeys(["step-from-prompt", "step-from-batch", "step-on-terminal"], "2"),
    }
