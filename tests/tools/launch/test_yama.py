"""Who may use cross-memory attach on a rank, under a stand-in for Yama (support/yama.c)."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from support.children import DEADLINE, Child, hear
from support.meshes import finish, in_thread

import tensorwire as tw
from tensorwire import _core

# The last command keeps the shell from giving its place to Python.
WRAPPER = ("sh", "-c", '"$@"; exit $?', "-")


class Yama:
    def __init__(self, library, folder):
        self.folder = folder
        self.env = {"LD_PRELOAD": str(library), "YAMA_FOLDER": str(folder)}
        folder.mkdir()
        self.set_scope(1)

    def set_scope(self, scope):
        (self.folder / "scope").write_text(f"{scope}\n")

    def ptracers(self):
        """One for each process that named one."""
        return [int(os.readlink(link)) for link in self.folder.glob("[0-9]*")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source = Path(__file__).parents[2] / "support/yama.c"
    built = tmp_path_factory.mktemp("yama") / "yama.so"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", built], check=True, timeout=DEADLINE)
    return built


@pytest.fixture
def yama(library, tmp_path):
    return Yama(library, tmp_path / "yama")


def copies_directly(comm):
    data = np.arange(1 << 20)
    request = comm.isend(data, 1 - comm.rank)
    assert np.array_equal(comm.recv(1 - comm.rank), data)
    request.wait()
    return comm.stats()["copied_directly"] > 0


def join_and_copy(rank, store):
    with tw.init(rank, 2, store, timeout=DEADLINE) as comm:
        return copies_directly(comm)


def reach_what_is_told():
    return _core.can_reach(*hear())


def test_spawn_admits_the_job_and_not_the_callers_other_children(yama):
    def rank(comm):
        mark = np.frombuffer(os.urandom(16), np.uint8)
        where = comm.all_gather((os.getpid(), mark.ctypes.data, mark.tobytes()))[1 - comm.rank]
        with closing(Child(reach_what_is_told)) as helper:
            helper.tell(where)
            by_helper = helper.result()
        if comm.rank == 0:
            with open(fifo, "w") as pipe:
                json.dump([*where[:2], where[2].hex()], pipe)
            Path(fifo).read_text()  # Until the outsider has tried.
        return copies_directly(comm), by_helper, os.getppid()

    def outsider():
        pid, address, expected = json.loads(Path(fifo).read_text())
        reached = _core.can_reach(pid, address, bytes.fromhex(expected))
        Path(fifo).write_text("")
        return reached

    os.mkfifo(fifo := str(yama.folder / "fifo"))
    with closing(Child(outsider, env=yama.env)) as other:
        results = tw.spawn(rank, 2, timeout=DEADLINE, env=yama.env)
        assert other.result() is False
    supervisor = results[0][2]
    assert results == [(True, True, supervisor)] * 2
    assert yama.ptracers() == [supervisor] * 2 and supervisor != os.getpid()


@pytest.mark.parametrize(
    "env",
    [
        {"TENSORWIRE_CROSS_MEMORY": "off"},
        {"TENSORWIRE_PTRACER": "off"},
        {"TENSORWIRE_TRANSPORT": "tcp"},
    ],
    ids=str,
)
def test_nothing_is_granted_where_it_is_not_wanted(yama, env):
    assert tw.spawn(copies_directly, 2, timeout=DEADLINE, env=yama.env | env) == [False] * 2
    assert not yama.ptracers()


def test_a_launcher_does_not_hide_a_misspelt_value():
    with pytest.raises(ValueError, match="TENSORWIRE_PTRACER"):
        tw.spawn(copies_directly, 2, timeout=DEADLINE, env={"TENSORWIRE_PTRACER": "of"})


def test_run_names_its_supervisor_through_a_wrapper_and_over_an_inherited_value(tensorwire, yama):
    code = (
        "import psutil, tensorwire as tw\n"
        f"with tw.init(timeout={DEADLINE}) as comm:\n"
        "    assert comm._world.links.reached\n"
        "    print(psutil.Process().parent().ppid())\n"
        "    comm.barrier()"
    )
    shell = tensorwire.folder / "a) 1 (b"  # Its name shows in /proc, before its parent's id.
    shell.symlink_to(shutil.which("sh"))
    command = ("--no-python", shell, *WRAPPER[1:], sys.executable, "-c", code)
    env = yama.env | {"TENSORWIRE_PTRACER": os.getpid()}
    result = tensorwire("run", "-n", 2, *command, env=env)
    assert result.returncode == 0, result.stderr
    assert yama.ptracers() == [int(pid) for pid in result.stdout.split()]
    assert len({*yama.ptracers()} - {os.getpid(), tensorwire.started[0].pid}) == 1


@pytest.mark.parametrize(
    ("value", "prefix", "admitted"),
    [
        ("", (), False),
        ("parent", (), True),
        ("{launcher}", WRAPPER, True),
        ("{stranger}", (), False),
    ],
)
def test_other_launchers_have_the_setting(yama, tmp_path, value, prefix, admitted):
    with ExitStack() as stack:
        stranger = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        value = value.format(launcher=os.getpid(), stranger=stranger.pid)
        env, store = yama.env | {"TENSORWIRE_PTRACER": value}, f"file://{tmp_path}/store"
        ranks = [
            stack.enter_context(closing(Child(join_and_copy, rank, store, env=env, prefix=prefix)))
            for rank in (0, 1)
        ]
        assert [rank.result() for rank in ranks] == [admitted] * 2
    assert yama.ptracers() == [os.getpid()] * 2 * admitted


@pytest.mark.parametrize(
    ("scope", "ptracer", "verdict", "mentioned_by"),
    [
        (0, "", "yes", []),
        (1, "", "yes", ["Yama"]),
        (1, "off", "no", ["single copy"]),
        (2, "", "no", ["single copy"]),
    ],
)
def test_doctor_mentions_the_setting(tensorwire, yama, scope, ptracer, verdict, mentioned_by):
    yama.set_scope(scope)
    result = tensorwire("doctor", "--json", env=yama.env | {"TENSORWIRE_PTRACER": ptracer})
    findings = {one["subject"]: one for one in json.loads(result.stdout)}
    del findings["settings"]
    assert result.returncode == 0 and findings["single copy"]["verdict"] == verdict
    assert [name for name in findings if "_PTRACER" in findings[name]["detail"]] == mentioned_by


@pytest.mark.slow
def test_ranks_of_two_jobs_talk_without_being_admitted_to_each_other(yama, tmp_path):
    dist = pytest.importorskip("torch.distributed")
    path = str(tmp_path / "store")

    def job(rank):
        return join_and_copy(rank, dist.FileStore(path, -1)), os.getppid()

    jobs = [in_thread(tw.spawn, job, 1, [rank], timeout=DEADLINE, env=yama.env) for rank in (0, 1)]
    direct, supervisors = zip(*(result for (result,) in finish(jobs)), strict=True)
    assert direct == (False, False) and sorted(yama.ptracers()) == sorted(supervisors)
