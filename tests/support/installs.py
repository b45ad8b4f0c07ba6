"""Building and installing the package as a user would, away from the checkout."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.children import clean_environment
from support.programs import need

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("BUILD", ROOT / "build"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SMOKE = ROOT / "tests/system/packaging/smoke.py"
ARCH = platform.machine()
SECONDS = 1800
# For builds that are to show only that the sources are complete.
UNOPTIMISED = "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DTENSORWIRE_LTO=OFF"
ENCRYPTED = {
    "TENSORWIRE_TRANSPORT": "tcp",
    "TENSORWIRE_ENCRYPT": "on",
    "TENSORWIRE_SECRET": "a secret for one test",
}
# The tests that depend most on the interpreter.
THREADS_AND_INTERRUPTS = [
    *("tests/core/base", "tests/core/conformance", "tests/core/elastic", "tests/patterns/channels"),
    "tests/tools/launch/test_lazy_annotations.py",
    *("-k", "(thread or interrupt or ctrl_c or loops or lazy) and not (attach or tcp)"),
]
PATHS = [{}, {"TENSORWIRE_TRANSPORT": "tcp"}, ENCRYPTED]


def attempt(*command, cwd=None, **variables):
    environment = clean_environment(**variables)
    if "PYTHONPATH" not in variables:
        environment.pop("PYTHONPATH", None)
    return subprocess.run(
        [*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def need_conda():
    need("make", os.environ.get("CONDA", "micromamba"))


def make_with_conda(*arguments):
    need_conda()
    run("make", *arguments, cwd=ROOT)


def manylinux_wheel(version, folder, arch=ARCH):
    make_with_conda("wheels", f"PYTHONS={version}", f"ARCHS={arch}", f"DIST={folder}/dist")
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def conda_prefix(version, arch=ARCH):
    """Where `make wheels` has put conda-forge's Python."""
    return BUILD / "conda/python" / arch / version


def python_of(version, source):
    if source == "conda-forge":
        return conda_prefix(version) / "bin/python"
    need("pyenv")
    found = Path(run("pyenv", "root").strip(), "versions").glob(f"{version}.*/bin/python")
    return next(found, None) or pytest.skip(f"needs pyenv's Python {version}")


def source_files():
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [name for name in names.split("\0") if (ROOT / name).is_file()]


def copy_of_the_sources(folder):
    """A repository of the working tree as it stands."""
    for name in source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Copy the sources", cwd=folder)
    return folder


def build_sdist(folder):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


class Installation:
    """A new environment. Its path has nothing else, so no compiler, unless `PATH` is given."""

    def __init__(self, python, folder, *requirements, **variables):
        self.folder, self.programs = folder, folder / "venv/bin"
        run(python, "-m", "venv", self.programs.parent)
        self.install(*requirements, **variables)

    def install(self, *requirements, **variables):
        command = [self.programs / "pip", "install", *requirements]
        run(*command, cwd=self.folder, **{"PATH": self.programs} | variables)

    def attempt(self, program, *arguments, **variables):
        command = [self.programs / program, *arguments]
        return attempt(*command, cwd=self.folder, PATH=self.programs, **variables)

    def __call__(self, program, *arguments, **variables):
        command = [self.programs / program, *arguments]
        return run(*command, cwd=self.folder, PATH=self.programs, **variables)

    def findings(self, **variables):
        found = json.loads(self("tensorwire", "doctor", "--json", **variables))
        return {one["subject"]: (one["verdict"], one["detail"]) for one in found}

    def check(self):
        """Run a job on each path, and each of the command's other parts."""
        shutil.copy(SMOKE, self.folder)
        for settings in PATHS:
            output = self("tensorwire", "run", "-n", 2, SMOKE.name, **settings)
            assert output.count(f"passed with {self.programs.parent}/") == 2
        findings = self.findings()  # through tw.spawn
        assert {findings[one][0] for one in ("shared memory", "TCP", "encryption")} == {"yes"}
        assert findings["version"][1].startswith(self("tensorwire", "--version").strip() + " on ")
        assert "--trace" in self("tensorwire", "run", "--help")
        timed = self("tensorwire", "bench", "--json", "--sizes=8", "--seconds=0.001")
        assert json.loads(timed)["verified"]
        assert "ranks" in json.loads(self("tensorwire", "status", "--json"))

    def run_our_tests(self, *selection, **variables):
        """On what is installed here: the checkout's `src` is on no path."""
        self.install("pytest", "pytest-timeout", "hypothesis")
        pytest_ = [self.programs / "python", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        path = f"{self.programs}:{os.environ['PATH']}"
        output = run(*pytest_, "-m", "not slow", *selection, cwd=ROOT, PATH=path, **variables)
        assert " passed" in output.splitlines()[-1]
