"""Which tests each way of calling pytest runs, and CI's check that none is forgotten."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.children import DEADLINE, clean_environment

ROOT = Path(__file__).parents[2]
PLAIN = """
import pytest
def test_quick(): pass
@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sizes(size): pass
@pytest.mark.slow
@pytest.mark.soak
def test_soak(): pass
"""
INTEROP = "import pytest\npytestmark = pytest.mark.interop\ndef test_ray(): pass\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_plain.py").write_text(PLAIN)
    (tmp_path / "test_ray.py").write_text(INTEROP)
    return tmp_path


def python(project, *arguments):
    environment = clean_environment(PYTHONPATH=ROOT / "tests", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    options = {"capture_output": True, "text": True, "timeout": DEADLINE}
    return subprocess.run([sys.executable, *arguments], cwd=project, env=environment, **options)


def passed(project, report, *arguments):
    options = ["-rp", "-p", "support.selection", f"--junitxml={report}.xml"]
    done = python(project, "-m", "pytest", *options, *arguments)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    return [line.partition("::test_")[2] for line in lines if line.startswith("PASSED")]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["test_plain.py"], ["quick", "sizes[1]", "sizes[2]"]),
        (["-m", "not interop"], ["quick", "sizes[1]"]),
        (["-m", "soak"], ["soak"]),
    ],
)
def test_a_suite_is_run_or_imported_only_if_it_is_asked_for(project, arguments, expected):
    (project / "test_ray.py").write_text(INTEROP + "import absent")
    assert passed(project, "test", *arguments) == expected


def test_ci_wants_each_test_to_run_once(project):
    def complaints():
        done = python(project, ROOT / ".ci/check_selection.py", project)
        assert bool(done.returncode) == bool(done.stderr)
        return sorted(done.stderr.splitlines())

    assert passed(project, "test") == ["quick", "sizes[1]"]
    assert complaints() == [
        "test_plain.py::test_sizes[2] ran in no target",
        "test_ray.py ran in no target",
    ]
    assert passed(project, "test-slow", "-m", "slow") == ["sizes[2]"]
    assert passed(project, "test-interop", "-m", "interop") == ["ray"]
    assert complaints() == []
    assert passed(project, "another", "-k", "quick") == ["quick"]
    assert complaints() == ["test_plain::test_quick ran 2 times"]
