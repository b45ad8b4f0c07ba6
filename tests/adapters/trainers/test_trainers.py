"""Accelerate and Lightning, unchanged, under `tensorwire exec --replace-gloo`."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.children import clean_environment, free_port

pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("test_host")]
HERE = Path(__file__).parent
REPLACED = [sys.executable, "-m", "tensorwire", "exec", "--replace-gloo", "--"]
QUIET = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "CUDA_VISIBLE_DEVICES": ""}


def run(folder, command, port, **variables):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    with (
        open(log := folder / "log", "w") as file,
        psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=clean_environment(**QUIET, **address, **variables, TMPDIR=folder),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        ) as job,
    ):
        try:
            assert job.wait(150) == 0, log.read_text()
        finally:
            if job.is_running():  # Launchers put their ranks in other sessions.
                for process in [*job.children(recursive=True), job]:
                    process.kill()


def accelerate_launch(port):
    # It starts several processes only for GPUs. ACCELERATE_USE_CPU then keeps them on the CPU.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    return [*launch, "--num_processes=2", f"--main_process_port={port}"]


def torchrun(port):
    options = ["--nproc-per-node=2", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def mpirun(port):
    if not shutil.which("mpirun.openmpi"):
        pytest.skip("needs Open MPI")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    return ["mpirun.openmpi", *options, sys.executable]


@pytest.mark.parametrize(
    ("script", "launcher"),
    [("test_script", accelerate_launch), ("test_ops", mpirun), ("test_sync", torchrun)],
)
def test_accelerates_own_scripts(tmp_path, script, launcher):
    port = free_port()
    command = [*REPLACED, *launcher(port), HERE / "accelerate_script.py", script]
    run(tmp_path, command, port, ACCELERATE_USE_CPU="true")
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["tensorwire"] * 2


def train(folder, before, strategy):
    run(folder, [*before, sys.executable, HERE / "lightning_script.py", strategy], free_port())
    return [torch.load(folder / f"rank{rank}") for rank in (0, 1)]


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    ranks = train(tmp_path_factory.mktemp("gloo"), [], "ddp")
    assert [rank["backend"] for rank in ranks] == ["gloo"] * 2
    return ranks[0]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_trains_to_gloos_weights(tmp_path, on_gloo, strategy):
    for rank in train(tmp_path, REPLACED, strategy):
        assert rank["backend"] == "tensorwire" and rank["steps"] == 8
        torch.testing.assert_close(rank["results"], on_gloo["results"], rtol=0, atol=0)
