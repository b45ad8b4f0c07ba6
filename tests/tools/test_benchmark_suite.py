"""The benchmark suite runs, and its checks can fail. Nothing here depends on a time."""

import importlib
import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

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


def on_path(*folders):
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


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
            assert [*row["samples"]] == [e.label for e in case.entries]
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
        "feed-cpu feed-slow",
    ],
)
def test_every_row_of_these_cases_is_measured(run_briefly, patterns):
    run_briefly(*patterns.split())


def test_elastic_jobs_are_measured_at_a_chosen_size(load, tmp_path):
    effort = ["--sizes", "4", "--ranks", "3", "--rounds", "1", "--turn-ms", "1"]
    done = run_suite("elastic", *effort, "--folder", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    cases = load("cases").SETS["elastic"]
    assert sorted(row["case"] for row in rows) == sorted(n for n in cases for _ in cases[n].forms)
    assert all(figure > 0 for row in rows for [figure] in row["samples"].values())
    assert {row["size"] for row in rows if row["case"].startswith("crowd-")} == {4}


def test_a_servers_memory_is_measured(run_briefly):
    assert run_briefly("server-memory")["server-memory", ""]["tensorwire"][0] > 0


def test_publishing_is_measured(load, tmp_path):
    if missing := load("needs").distilgpt2():
        pytest.skip(f"needs {missing}")
    done = run_suite("subscribe", "publish-memory", "--rounds", "1", "--folder", tmp_path)
    assert done.returncode == 0, done.stderr
    _, memory = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert 0.9 < memory["samples"]["tensorwire"][0] < 1.1


def test_tls_is_measured_against_the_ssl_module(load, run_briefly):
    if missing := load("needs").openssl():
        pytest.skip(f"needs {missing}")
    run_briefly("tls*")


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
    run_briefly("pygloo", PYGLOO_PYTHON=sys.executable, PYTHONPATH=on_path(tmp_path))


def test_the_gpu_cases_run_on_a_simulated_gpu(run_briefly, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_SIMULATED_GPU)
    run_briefly("gpu-*", PYTHONPATH=on_path(tmp_path, REPOSITORY / "tests"))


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
        assert f"\n  {name:28}{case.summary}\n" in listed
    monkeypatch.setattr(sys, "argv", ["suite"])
    assert load("arguments").read().cases == [*cases.BY_DEFAULT]
    assert not any(case.needs() for case in cases.BY_DEFAULT.values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing"], "no case matches 'nothing'"),
        (["--sizes", "6"], "multiple of 4"),
        (["--rounds", "0"], "1 or more"),
        (["small", "--plot", "speed.png"], "--plot needs one of the cases"),
        (["--ranks", "1"], "2 or more"),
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


@pytest.mark.parametrize(
    ("name", "size", "target"),
    [("all-gather", 128 << 10, 0.8), ("all-gather", 129 << 10, 1), ("hand-off", 1 << 20, None)],
)
def test_the_target_depends_on_the_size(load, name, size, target):
    case = load("cases").CASES[name]
    samples = {entry.label: [10] for entry in case.rivals} | {"tensorwire": [9]}
    row = load("measure").judge(name, case, size, samples)
    assert (row.target, row.met) == (target, target and target > 0.9)


@pytest.mark.parametrize(
    ("patterns", "ranks"),
    [
        ("stream exchange produce rivals-hand-off", 2),
        ("barrier broadcast all-* reduce-scatter memory-groups", 3),
        ("backend-broadcast backend-all-*", 2),
    ],
)
def test_our_side_runs_without_its_rivals_installed(load, tmp_path, patterns, ranks):
    measure = load("measure")
    effort = measure.Effort(rounds=1, buffers=2, turn_seconds=0.001)
    with closing(load("jobs").Jobs(tmp_path)) as jobs:
        for name, case in load("cases").CASES.items():
            for form in case.forms if any(fnmatch(name, one) for one in patterns.split()) else ():
                alone = replace(case, rivals=(), context=())
                (row,) = measure.measure(name, alone, form, ranks, 200, effort, jobs)
                assert row.medians()["tensorwire"] > 0 or row.unit == "bytes"


@pytest.mark.parametrize(
    "call", ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
)
def test_a_collective_that_does_nothing_is_noticed(load, tmp_path, call):
    calls = dict.fromkeys([call.replace("broadcast", "broadcast_into"), "all_reduce"], print)
    library = SimpleNamespace(rank=1, size=3, output_first=True, **calls)
    trial = load("trial").Trial(library, tmp_path, 1200, 1, 1)
    with pytest.raises(load("trial").WrongDataError):
        load("workloads.collectives").Collective(trial, call, "numpy").check()


def test_hosts_give_a_time_and_the_bytes_sent(load, tmp_path):
    if missing := load("needs").hosts():
        pytest.skip(f"needs {missing}")
    measure, cases = load("measure"), load("cases").CASES
    effort = measure.Effort(rounds=1, buffers=1, turn_seconds=0.001)
    with closing(load("jobs").Jobs(tmp_path)) as jobs:
        for name in ("hosts-4x1", "state-dict-4x1"):
            ours = cases[name].ours
            # Two hosts and no gloo, because every rank takes seconds to import torch.
            options = dict.fromkeys(ours.options.keys() & {"hosts"}, 2)
            ours = replace(ours, contender=replace(ours.contender, hosts=(0, 1)), options=options)
            case = replace(cases[name], ours=ours, rivals=())
            for form in case.forms:
                time, sent = measure.measure(name, case, form, 2, 1 << 20, effort, jobs)
                assert (time.unit, sent.unit) == ("seconds", "traffic")
                assert 1 <= sent.medians()["tensorwire"] < 2, sent


@pytest.fixture
def saved(load, tmp_path):
    """Saves a made-up run, in which we take `ours` seconds and every other entry takes 1."""

    def save(file, names, ours, processor="Some processor"):
        rows = []
        for name in names:
            case = load("cases").CASES[name]
            samples = {entry.label: [1] for entry in case.entries} | {"tensorwire": [ours]}
            rows += [load("measure").judge(name, case, size, samples) for size in case.sizes]
            if case.traffic:
                rows.append(replace(rows[-1], unit="traffic"))
        machine = load("system").machine() | {"processor": processor}
        load("results").Results(machine, {}, {}, rows).save(tmp_path / file)
        return tmp_path / file

    return save


def test_saved_runs_are_merged_and_their_rounds_pooled(saved):
    first, second = saved("a", ["barrier", "rate"], 2), saved("b", ["barrier"], 0.5)
    done = run_suite("--load", first, second, saved("c", ["barrier"], 0.1))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Some processor, ")
    rows = [line.split(" | ")[:3] for line in done.stdout.splitlines() if line.startswith("| `")]
    assert rows == [["| `rate`", "8 B", "2 s"], ["| `barrier` 2 ranks", "", "500 ms"]]
    assert "1 of 2 targets met" in done.stdout
    assert "`rate`" not in run_suite("collectives", "--load", first).stdout


def test_results_that_are_unreadable_or_from_another_machine_are_refused(saved, tmp_path):
    (tmp_path / "other").write_text("[]")
    good, foreign = saved("a", ["rate"], 1), saved("b", ["rate"], 1, "Another")
    for file, cause in [(tmp_path / "other", "cannot read"), (foreign, "different machines")]:
        done = run_suite("--load", good, file)
        assert done.returncode == 1
        assert cause in done.stderr


@pytest.mark.parametrize("names", [["barrier"], ["sweep", "stream", "all-reduce", "hosts-4x1"]])
def test_the_plot_is_drawn_from_whatever_was_saved(saved, tmp_path, names):
    pytest.importorskip("matplotlib")
    done = run_suite("--load", saved("a", names, 2), "--plot", tmp_path / "speed.png")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
