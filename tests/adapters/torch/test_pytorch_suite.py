"""Every CPU test that torch's own distributed suite offers to a plug-in backend."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run_suite(size, *names):
    command = [
        sys.executable,
        Path(__file__).with_name("pytorch_suite.py"),
        "tensorwire",
        str(size),
    ]
    done = subprocess.run(
        [*command, *names],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def assert_passed(outcomes, on_2_13):
    failures = [f"{name} {text}" for name, text in outcomes.items() if text.startswith("failed")]
    assert not failures, "\n".join(failures)
    passed = list(outcomes.values()).count("passed")
    assert passed >= (on_2_13 if torch.__version__.startswith("2.13.") else 1)


@pytest.fixture(scope="module")
def at_three_ranks():
    return run_suite(3)


def test_at_three_ranks(at_three_ranks):
    assert_passed(at_three_ranks, on_2_13=66)


def test_those_that_need_more_at_eight_ranks(at_three_ranks):
    names = [name for name, text in at_three_ranks.items() if "world size" in text.lower()]
    assert names
    assert_passed(run_suite(8, *names), on_2_13=14)
