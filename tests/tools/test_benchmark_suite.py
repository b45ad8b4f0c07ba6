"""The benchmark suite runs, and its checks can fail. Nothing here depends on a time."""

import importlib
import json
import os
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
# A `sitecustomize` for the suite and its ranks. It adds the calls that only the benchmark makes.
ONE_SIMULATED_GPU = """
import sys
if "benchmarks.suite" in sys.orig_argv[2]:
    import os, torch
    from importlib.machinery import ModuleSpec
    from support.simulator import gpu, nccl
    from support.staging import simulate

    gpu.COUNT, nccl.State.folder = 1, os.path.dirname(__file__)
    simulate("torch")
    arrays = simulate("cupy")
    cupy = sys.modules["cupy"]
    cupy.__spec__, cupy.cuda.nccl.NCCL_FLOAT32 = ModuleSpec("cupy", None), nccl.DTYPES.index("f4")
    cupy.asarray, cupy.asnumpy = arrays.holding, arrays.peek
    cupy.ndarray.size = property(lambda self: self._elements.size)
    torch.cuda.get_device_name = lambda: "simulated GPU"
    torch.cuda.synchronize = lambda: arrays.inner().synchronize()
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    return lambda name: importlib.import_module(f"benchmarks.suite.{name}")


def run_suite(*arguments, **env):
    command = [sys.executable, "-m", "benchmarks.suite", *arguments]
    return subprocess.run(
        command, cwd=REPOSITORY, env=os.environ | env, capture_output=True, text=True, timeout=150
    )


@pytest.fixture
def run_briefly(load, tmp_path):
    """Each form of each case must give a row, with a figure for each entry in each round."""

    def run(*patterns, **env):
        effort = ["--sizes", "200", "--rounds", "1", "--turn-ms", "1", "--folder", tmp_path]
        done = run_suite(*patterns, *effort, **env)
        assert done.returncode == 0, done.stderr
        cases = load("cases").CASES
        names = [name for name in cases if any(fnmatch(name, one) for one in patterns)]
        rows = json.loads((tmp_path / "results.json").read_text())["rows"]
        assert [row["case"] for row in rows] == [name for name in names for _ in cases[name].forms]
        for row in rows:
            case = cases[row["case"]]
            assert [*row["samples"]] == [e.label for e in (case.ours, *case.rivals, *case.context)]
            assert all(figure > 0 or case.unit == "bytes" for [figure] in row["samples"].values())
            assert f"| `{row['case']}` {row['form']}".rstrip() + " | 200 " in done.stdout
        return {(row["case"], row["form"]): row["samples"] for row in rows}

    return run


def test_cases_that_need_no_peer_give_a_table_and_samples(tmp_path):
    cases = ["bulk-shared", "allocating-recv", "strided-transposed", "overlap", "growth-receives"]
    effort = ["--sizes", "1200", "--buffers", "2", "--rounds", "2", "--turn-ms", "1"]
    done = run_suite(*cases, *effort, "--folder", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["case"] for row in rows] == cases
    for row in rows:
        assert [len(figures) for figures in row["samples"].values()] == [2, 2]
        assert f"| `{row['case']}` | 1,200 " in done.stdout


@pytest.mark.parametrize(
    "patterns",
    [
        "scale-*",
        "strided-* behind-large* overlap-* growth-messages memory-tree striping killed-rank",
        "parameter-server",
    ],
)
def test_every_row_of_these_cases_is_measured(run_briefly, patterns):
    run_briefly(*patterns.split())


def test_codecs_are_measured_one_by_one(run_briefly):
    rows = run_briefly("codec-*")
    assert rows["codec-size", "Cast('float16')"] == {"tensorwire": [0.5]}


def test_codecs_are_measured_between_test_hosts(load, run_briefly):
    if missing := load("needs").hosts():
        pytest.skip(f"needs {missing}")
    run_briefly("slow-link-1gbit")


def test_the_pygloo_program_runs_with_ours_on_both_sides(run_briefly, tmp_path):
    (tmp_path / "pygloo.py").write_text(
        "import sys\nfrom tensorwire.compat import pygloo\nsys.modules[__name__] = pygloo"
    )
    run_briefly("pygloo", PYGLOO_PYTHON=sys.executable, PYTHONPATH=str(tmp_path))


def test_the_gpu_cases_run_on_a_simulated_gpu(run_briefly, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_SIMULATED_GPU)
    run_briefly("gpu-*", PYTHONPATH=f"{tmp_path}:{REPOSITORY / 'tests'}")


@pytest.mark.parametrize(("options", "status"), [([], 1), (["--skip-missing"], 0)])
def test_a_case_says_what_it_lacks_and_the_rest_still_run(tmp_path, monkeypatch, options, status):
    monkeypatch.delenv("TEST_RAY_CLUSTER", raising=False)
    arguments = ["pygloo", "ray", "codec-size", "--sizes", "200", "--folder", tmp_path, *options]
    done = run_suite(*arguments, PYGLOO_PYTHON="")
    assert done.returncode == status
    assert "pygloo is skipped: it needs PYGLOO_PYTHON" in done.stderr
    assert "ray is skipped: it needs the Ray cluster on test hosts" in done.stderr
    assert "| `codec-size` " in done.stdout


def test_help_lists_every_case_and_the_default_ones_need_nothing(load, monkeypatch):
    cases, listed = load("cases"), run_suite("--help").stdout
    for name, case in cases.CASES.items():
        assert f"\n  {name:24}{case.summary}\n" in listed
    monkeypatch.setattr(sys, "argv", ["suite"])
    assert load("__main__").read_arguments().cases == [*cases.BY_DEFAULT]
    assert not any(case.needs() for case in cases.BY_DEFAULT.values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing"], "no case matches 'nothing'"),
        (["--sizes", "6"], "multiple of 4"),
        (["--rounds", "0"], "1 or more"),
        (["small", "--plot", "speed.png"], "needs the case `sweep`"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    done = run_suite(*arguments)
    assert done.returncode == 2
    assert cause in done.stderr


def test_one_wrong_element_or_a_misplaced_piece_is_noticed(load):
    trial = load("trial")
    x = trial.fill(np.empty(200_000, "f4"), 3)
    trial.verify([x], 3)
    for wrong in (np.append(x[:-1], 0), np.roll(x, 4096)):
        with pytest.raises(trial.WrongDataError):
            trial.verify([x, wrong], 3)


def test_the_ratio_is_taken_round_by_round_against_the_best_rival(load):
    case = load("cases").CASES["small"]
    samples = {rival.label: [90, 90, 90] for rival in case.rivals}
    samples |= {"tensorwire": [1, 6, 12], "MPICH": [4, 10, 16]}
    row = load("measure").judge("small", case, 8, samples)
    assert (row.best_rival, row.ratio, row.met) == ("MPICH", 0.6, False)
