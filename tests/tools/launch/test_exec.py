"""`tensorwire exec`, as a user's shell sees it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.children import DEADLINE, clean_environment

from tensorwire._tools.launch import replacement

REPLACE = ("exec", "--replace-gloo", "--")
SHOW_ENVIRONMENT = (sys.executable, "-c", "import json, os; print(json.dumps({**os.environ}))")


def test_the_command_takes_its_place(tensorwire):
    script = 'echo $$ "$@"; read line; echo $line; exit 7'
    words = ["--help", "--", "a b", "--replace-gloo"]
    job = tensorwire.start(*REPLACE, "sh", "-c", script, "-", *words, stdin=subprocess.PIPE)
    out, _ = job.communicate("typed\n", timeout=DEADLINE)
    assert (job.returncode, out) == (7, f"{job.pid} {' '.join(words)}\ntyped\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_have_their_usual_effect(tensorwire, number):
    job = tensorwire.start("exec", "sh", "-c", "echo; exec sleep 600")
    job.stdout.readline()
    job.send_signal(number)
    assert job.wait(DEADLINE) == -number


def test_it_sets_only_the_path_and_only_once(tensorwire):
    plain = subprocess.check_output(
        SHOW_ENVIRONMENT, env=clean_environment(COLUMNS=200), timeout=DEADLINE
    )
    assert json.loads(tensorwire("exec", *SHOW_ENVIRONMENT).stdout) == json.loads(plain)
    inner = ("-m", "tensorwire", "exec", "--replace_gloo")
    nested = tensorwire(*REPLACE, sys.executable, *inner, *SHOW_ENVIRONMENT)
    assert json.loads(nested.stdout) == json.loads(plain) | replacement.variables()


def test_two_installations_on_the_path_hook_once_and_run_the_users_sitecustomize(
    tensorwire, tmp_path
):
    ours = replacement.variables()["PYTHONPATH"].split(os.pathsep)
    other = shutil.copytree(ours[0], tmp_path / "other/tensorwire/torch/_startup")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("THEIRS = True")
    path = os.pathsep.join(map(str, [other, tmp_path / "site", *ours[1:]]))
    code = "import sitecustomize as s, sys; print(s.THEIRS, str(sys.meta_path).count('AfterTorch'))"
    done = tensorwire(*REPLACE, sys.executable, "-c", code, env={"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == ("True 1\n", "")


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ([], 2, "Missing argument"),
        ([""], 2, "empty"),
        (["absent"], 127, "cannot run absent: there is no such command"),
        (["torchrun app.py"], 127, "without quotes"),
        (["A=1", "true"], 127, "put env before it"),
        (["app.py"], 127, "put python before it"),
        (["./app.py"], 126, "put python before it"),
        (["./orphan"], 127, "interpreter that it names is missing"),
        (["/"], 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_run_is_explained(tensorwire, tmp_path, command, status, cause):
    (tmp_path / "app.py").touch()
    (tmp_path / "orphan").write_text("#!/absent\n")
    (tmp_path / "orphan").chmod(0o755)
    done = tensorwire(*REPLACE, *command)
    assert done.returncode == status and cause in done.stderr


def test_open_mpi_is_told_to_pass_the_path_on(tmp_path, monkeypatch):
    mpirun, export = str(tmp_path / "mpirun"), ["-x", "PYTHONPATH"]
    command = [mpirun, "a", ":", "b"]
    assert replacement.reaching_other_hosts(command)[0] == command
    (tmp_path / "ompi_info").touch()
    assert replacement.reaching_other_hosts(command)[0] == [mpirun, *export, "a", ":", *export, "b"]
    monkeypatch.setenv("OMPI_MCA_mca_base_env_list", "A")
    words, variables = replacement.reaching_other_hosts(command)
    assert words == command and variables["OMPI_MCA_mca_base_env_list"] == "A;PYTHONPATH"
