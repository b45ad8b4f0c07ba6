"""Free-threaded Python turns the GIL on for us, and we refuse to run where it may not."""

import pytest
from support.installs import (
    SECONDS,
    THREADS_AND_INTERRUPTS,
    Installation,
    manylinux_wheel,
    python_of,
)

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(SECONDS)]

# A thread runs throughout, so the GIL must be turned on under it.
IMPORTING = """
import sys, threading
stop = threading.Event()
def spin():
    while not stop.is_set():
        pass
threading.Thread(target=spin).start()
try:
    before = sys._is_gil_enabled()
    import tensorwire
    print(before, sys._is_gil_enabled())
finally:
    stop.set()
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("free-threaded")
    wheel = manylinux_wheel("3.14t", folder)
    return Installation(python_of("3.14t", "conda-forge"), folder, wheel)


def test_importing_turns_the_gil_on_and_python_says_so(installed):
    result = installed.attempt("python", "-c", IMPORTING)
    assert result.stdout == "False True\n"
    assert "RuntimeWarning" in result.stderr and "tensorwire._core" in result.stderr


def test_asking_for_the_gil_ends_the_warning(installed):
    result = installed.attempt("python", "-c", IMPORTING, PYTHON_GIL=1)
    assert (result.stdout, result.stderr) == ("True True\n", "")


@pytest.mark.parametrize(("flags", "env"), [(["-X", "gil=0"], {}), ([], {"PYTHON_GIL": 0})])
def test_it_is_not_imported_where_the_gil_is_kept_off(installed, flags, env):
    result = installed.attempt("python", *flags, "-c", IMPORTING, **env)
    assert result.stderr.splitlines()[-1].startswith("ImportError: tensorwire needs the GIL")


def test_jobs_run(installed):
    installed.check()
    assert "free-threaded" in installed.findings()["version"][1]


def test_a_job_warns_once_and_not_for_each_rank(installed):
    job = installed.attempt("tensorwire", "run", "-n", 3, "-m", "tensorwire", "--version")
    assert job.stdout.count("tensorwire") == 3 and job.stderr.count("RuntimeWarning") == 1


def test_our_tests_of_threads_and_interrupts_pass(installed):
    installed.run_our_tests(*THREADS_AND_INTERRUPTS, PYTHON_GIL=1)  # Some expect no warning.
