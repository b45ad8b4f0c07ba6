"""Building and installing the package as a user would, away from the checkout."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.children import clean_environment

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SMOKE = ROOT / "tests/system/packaging/smoke.py"
SECONDS = 1800
UNOPTIMISED = ["-DCMAKE_CXX_FLAGS_RELEASE=-O0", "-DTENSORWIRE_LTO=OFF"]
"""These builds are to show that the sources are complete, which optimising would only slow."""


def run(*command, cwd=None, **variables):
    environment = clean_environment(**variables)
    if "PYTHONPATH" not in variables:
        environment.pop("PYTHONPATH", None)
    result = subprocess.run(
        [*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def python_of(version):
    candidates = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        versions = Path(run("pyenv", "root").strip(), "versions")
        candidates += versions.glob(f"{version}.*/bin/python")
    for python in filter(None, candidates):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"needs Python {version}")


def source_files():
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [name for name in names.split("\0") if (ROOT / name).is_file()]


def build_sdist(folder):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


def install_and_use(python, folder, *requirements, **variables):
    """Install in a new environment, run jobs from there, and return its `bin`."""
    programs = folder / "venv/bin"
    run(python, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-compile", *requirements, cwd=folder, **variables)
    shutil.copy(SMOKE, folder)
    for transport in ("auto", "tcp"):
        command = [programs / "tensorwire", "run", "-n", 2, SMOKE.name]
        output = run(*command, cwd=folder, TENSORWIRE_TRANSPORT=transport)
        assert output.count(f"passed with {programs.parent}/") == 2
    return programs
