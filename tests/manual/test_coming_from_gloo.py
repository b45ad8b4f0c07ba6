"""docs/guides/coming-from-gloo.md."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.children import DEADLINE, free_port
from support.ranks import ranks

torch = pytest.importorskip("torch")
dist = torch.distributed


@pytest.mark.slow
def test_a_gloo_program_runs_unchanged(network, tmp_path, snippets):
    """On a test host, since torchrun listens on a fixed port of every interface."""
    program, commands = snippets
    (tmp_path / "train.py").write_text(program)
    [host] = network(1).hosts
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in commands.splitlines():
        in_folder = ["env", f"--chdir={tmp_path}", *shlex.split(command)]
        job = host.popen(in_folder, env, stdout=subprocess.PIPE, text=True)
        output, _ = job.communicate(timeout=DEADLINE)
        assert (job.returncode, output.count("2.0 from tensorwire")) == (0, 2)


def test_the_torch_backend_is_named_in_the_program(torch_rank_forker, snippets):
    def body(place, code):
        os.environ["RANK"] = str(place.rank)
        exec(code, {})
        dist.all_reduce(x := torch.ones(1))
        result = dist.get_backend(), x.item()
        place.meet()
        dist.destroy_process_group()
        return result

    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert torch_rank_forker.run(2, body, *snippets, env=env) == [("tensorwire", 2)] * 2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="torch cannot shrink")
@ranks(3, paths=["shm"], killed=[0], forker="dist_forker", joins=False)
def test_ddp_goes_on_in_a_shrunk_group(side, snippets):
    store = f"file://{side.folder}/torch"
    dist.init_process_group("tensorwire", store, world_size=side.size, rank=side.rank)
    old = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    side.meet()
    if side.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    [code], names = snippets, {"model": old, "batch": torch.full((4,), float(side.rank))}
    exec(code, names)
    assert (dist.get_rank(), dist.get_world_size()) == (side.rank - 1, 2)
    assert names["model"] is not old

    names["model"].zero_grad()
    exec(code, names)
    assert names["model"].module.weight.grad.tolist() == [[1.5] * 4]
    dist.destroy_process_group()
