"""torchrun's spellings, given to `tensorwire run`."""

import os

import pytest
from typer.testing import CliRunner

from tensorwire._tools.cli import app
from tensorwire._tools.launch import running

POINTER = "tensorwire exec --replace-gloo -- torchrun"


@pytest.fixture
def parse(monkeypatch):
    """The size and variables of the job that would start, or else the text of the error."""

    def parse(line):
        jobs = []

        def run_job(command, size, *, environment, **options):
            jobs.append((size, environment))
            return 0

        monkeypatch.setattr(running, "run_job", run_job)
        result = CliRunner().invoke(app, ["run", *line.split(), "--no_python", "true"])
        assert result.exit_code == (0 if jobs else 2), result.output
        return jobs[0] if jobs else " ".join(result.output.replace("│", " ").split())

    return parse


def test_a_torchrun_line_starts_a_job(tensorwire):
    script = tensorwire.script("print(comm.size, os.environ['MASTER_ADDR'], *sys.argv[1:])")
    line = "--standalone --nnodes=1 --node_rank 0 --nproc_per_node=2 --master-addr localhost"
    done = tensorwire("run", *line.split(), script, "--rdzv_id=1", "--nproc")
    assert done.stdout == "2 localhost --rdzv_id=1 --nproc\n" * 2, done.stderr


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("", 1),
        ("-n3", 3),
        ("--ranks 3", 3),
        ("--nproc-per-node 3 --nnodes 1:1 --node-rank=0 --max_restarts 0", 3),
        ("--nproc=3 --nnode 1", 3),
        ("--nproc-per-node cpu", len(os.sched_getaffinity(0))),
    ],
)
def test_ways_to_give_the_size(parse, line, size):
    assert parse(line) == (size, {})


@pytest.mark.slow
def test_devices_are_counted_as_torchrun_counts_them(parse, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert parse("--nproc-per-node auto") == parse("--nproc-per-node cpu")
    assert "Cuda is not available" in parse("--nproc-per-node gpu")


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("--master_addr=127.0.0.1 --master_port=29500", "127.0.0.1"),
        ("--master-addr tcp://localhost:29500", "localhost"),
        ("--master-addr [::1] --master-port 29500", "::1"),
    ],
)
def test_ways_to_give_the_address(parse, line, host):
    assert parse(line) == (1, {"MASTER_ADDR": host, "MASTER_PORT": "29500"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--nproc-per-node many", "cpu, gpu, xpu or auto"),
        ("--nproc-per-node 5000", "1 to 4096"),
        ("--master-addr node[01-04]", "single host"),
        ("--master-addr localhost:1 --master-port 2", "not that of --master-port"),
        ("--master-addr 192.0.2.1", POINTER),  # Nothing is sent there.
        ("--nnodes 2", POINTER),
        ("--nnodes 1:4", POINTER),
        ("--node_rank 1", POINTER),
        ("--max-restarts 3", POINTER),
        ("--max-r 3", "--restarts N"),
        ("--restarts -1", "0 or more"),
        ("--restarts 1.5", "0 or more"),
        ("--restarts=", "0 or more"),
        ("--red 3", POINTER),
        ("--rdzv_end=localhost:0", POINTER),
        ("-r3", POINTER),
    ],
)
def test_what_cannot_be_done_is_named(parse, line, cause):
    assert cause in parse(line)


@pytest.mark.slow
def test_each_of_torchruns_options_is_taken_or_left_to_it(parse):
    parser = pytest.importorskip("torch.distributed.run").get_args_parser()
    names = {name for action in parser._actions for name in action.option_strings}
    for name in names - {"-h", "--help"}:
        assert "No such option" not in parse(f"{name} 1"), name
