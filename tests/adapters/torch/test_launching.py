"""Whole scripts under `tensorwire run`, `tensorwire exec` and torchrun."""

import os
import subprocess
import sys
import textwrap

import pytest
from support.meshes import finish, in_thread

pytest.importorskip("torch")

# Both ranks send first, which hangs on gloo. The last message is still in flight at exit.
BODY = """
rank = dist.get_rank()
x = torch.full((1 << 18,), float(rank))
dist.send(x, 1 - rank)
dist.recv(x, 1 - rank)
assert (x == 1 - rank).all()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
model(torch.ones(2)).backward()
dist.monitored_barrier()
sys.stdout.write(f"{dist.get_backend()} is {dist.group.WORLD.name()}\\n")
dist.isend(x, 1) if rank == 0 else dist.recv(x, 0)
"""
IMPORTS = "import sys, torch, torch.distributed as dist\n"
TENSORWIRE_RUN = ["-m", "tensorwire", "run"]
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
]


def output(tmp_path, launcher, script, **env):
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, *launcher, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | env,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [[*TENSORWIRE_RUN, "-n", "2"], TORCHRUN],
    ids=["tensorwire-run", "torchrun"],
)
def test_a_script_with_one_word_changed(tmp_path, launcher):
    script = IMPORTS + "import tensorwire.torch\ndist.init_process_group('tensorwire')" + BODY
    assert output(tmp_path, launcher, script).count("tensorwire is tensorwire") == 2


def test_replace_gloo_runs_a_script_unchanged(tmp_path):
    script = IMPORTS + "dist.init_process_group('gloo')" + BODY
    launcher = [*TENSORWIRE_RUN, "--replace-gloo", "-n", "2"]
    assert output(tmp_path, launcher, script).count("gloo is tensorwire") == 2


@pytest.mark.slow
def test_replace_gloo_covers_every_way_to_ask_for_it_and_disturbs_nothing_else(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("THEIRS = True")
    script = """
        import importlib.util, sitecustomize, sys
        assert sitecustomize.THEIRS and "torch" not in sys.modules
        assert importlib.util.find_spec("torch")
        import torch.distributed as dist
        from torch.distributed import init_process_group

        def main():
            for backend in (dist.Backend.GLOO, "GLOO", "cpu:gloo", None):
                init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
                for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
                    print("served by", group.name())
                dist.destroy_process_group()

        if __name__ == "__main__":
            import multiprocessing
            (child := multiprocessing.get_context("spawn").Process(target=main)).start()
            child.join()
            sys.exit(child.exitcode)
    """
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    launcher = [*TENSORWIRE_RUN, "--replace-gloo", "-n", "1"]
    text = output(tmp_path, launcher, script, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert text.count("served by tensorwire") == 12


def test_nothing_is_registered_until_it_is_asked_for(tmp_path):
    script = """
        import tensorwire, torch.distributed as dist
        print(dist.is_backend_available("tensorwire"))
        import tensorwire.torch
        print(dist.is_backend_available("tensorwire"))
    """
    assert output(tmp_path, [], script).split() == ["False", "True"]


@pytest.mark.slow
def test_an_exit_handler_can_wait_for_a_future(tmp_path):
    script = """
        import atexit, sys

        @atexit.register
        def finish():
            dist.barrier(others)
            sys.stdout.write(f"{(future or reduce()).wait()[0].item()} ")

        import torch, torch.distributed as dist, tensorwire.torch

        def reduce():
            return dist.all_reduce(torch.ones(1), async_op=True).get_future()

        dist.init_process_group("tensorwire")
        others = dist.new_group()
        future = reduce() if dist.get_rank() == 0 else None
    """
    assert output(tmp_path, [*TENSORWIRE_RUN, "-n", "2"], script).count("2.0") == 2


EXEC = ["-m", "tensorwire", "exec", "--replace-gloo", "--"]
OWN_RANKS = (
    IMPORTS
    + "def main(rank, url):\n"
    + "    dist.init_process_group('gloo', url, rank=rank, world_size=2)"
    + textwrap.indent(BODY, "    ")
    + "    dist.destroy_process_group()\n"
    + "if __name__ == '__main__':\n"
    + "    torch.multiprocessing.spawn(main, [f'file://{sys.path[0]}/store'], 2)\n"
)


@pytest.mark.slow
def test_exec_in_front_of_torchrun(tmp_path):
    script = IMPORTS + "dist.init_process_group('gloo')" + BODY
    launcher = [*EXEC, sys.executable, *TORCHRUN]
    assert output(tmp_path, launcher, script).count("gloo is tensorwire") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [[*EXEC, sys.executable], [*TENSORWIRE_RUN, "--replace-gloo", "-n", "1"]],
    ids=["exec", "run"],
)
def test_a_script_that_spawns_its_own_ranks(tmp_path, launcher):
    assert output(tmp_path, launcher, OWN_RANKS).count("gloo is tensorwire") == 2


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1], ids=["ours-leads", "torchruns-leads"])
def test_jobs_of_two_launchers_form_a_group(tmp_path, first):
    def job(rank, launcher):
        (folder := tmp_path / str(rank)).mkdir()
        store = f"dist.FileStore('{tmp_path}/store', 2)"
        start = f"dist.init_process_group('gloo', store={store}, rank={rank}, world_size=2)"
        return in_thread(output, folder, launcher, IMPORTS + start + BODY)

    ours = job(first, [*TENSORWIRE_RUN, "--replace-gloo"])
    theirs = job(1 - first, [*EXEC, sys.executable, *TORCHRUN, "--nproc-per-node=1"])
    assert finish([ours, theirs]) == ["gloo is tensorwire\n"] * 2


@pytest.mark.slow
def test_under_replacement_torch_reads_addresses_as_typed(tmp_path):
    script = """
        import os, pytest, sys

        class Legacy:
            find_module = staticmethod(lambda *_: None)

        sys.meta_path.insert(1, Legacy)
        import torch.distributed as dist
        del sys.meta_path[1]

        def only_loopback(host_name, **options):
            assert host_name == "127.0.0.1", f"{host_name!r} would have been looked up"
            return dist.TCPStore(host_name, **options)

        sys.modules["torch.distributed.rendezvous"].TCPStore = only_loopback
        port = os.environ["MASTER_PORT"]
        for typed in f"127.0.0.1:{port}", "tcp://127.0.0.1", '"127.0.0.1"', "127.0.0.1\\r":
            os.environ["MASTER_ADDR"] = typed
            dist.init_process_group("gloo")
            dist.destroy_process_group()
        for typed, cause in ("node[01-04]", "not a list"), ("127.0.0.1:1", f"is not {port}"):
            os.environ["MASTER_ADDR"] = typed
            with pytest.raises(ValueError, match=f"MASTER_ADDR=.*{cause}"):
                dist.init_process_group("gloo")
        with pytest.raises(RuntimeError, match="the host .* not expanded"):
            dist.init_process_group("gloo", f"tcp://$head:{port}", rank=0, world_size=1)
    """
    output(tmp_path, [*TENSORWIRE_RUN, "--replace-gloo"], script)


@pytest.mark.slow
def test_gloo_is_replaced_even_if_torch_was_imported_before_our_hook(tmp_path):
    """As by a .pth file. Under -S the program does Python's start-up itself."""
    script = """
        import torch.distributed as dist, sitecustomize
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name())
    """
    path = os.pathsep.join(filter(None, sys.path))
    assert (
        output(tmp_path, [*EXEC, sys.executable, "-S"], script, PYTHONPATH=path) == "tensorwire\n"
    )
