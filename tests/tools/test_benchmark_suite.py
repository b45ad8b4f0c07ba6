"""The benchmark suite runs, and its checks can fail. Nothing here depends on a time."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    return lambda name: importlib.import_module(f"benchmarks.suite.{name}")


def run_suite(*arguments):
    command = [sys.executable, "-m", "benchmarks.suite", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=150)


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
