"""Installs that compile, in pip's own build environment, on conda-forge's Python."""

import os

import pytest
from support.installs import (
    SECONDS,
    UNOPTIMISED,
    Installation,
    build_sdist,
    conda_prefix,
    copy_of_the_sources,
    make_with_conda,
    python_of,
)

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(SECONDS)]


def git_url(folder):
    return f"git+file://{copy_of_the_sources(folder)}"


@pytest.mark.parametrize(("version", "source"), [("3.13", git_url), ("3.14", build_sdist)])
def test_it_builds_installs_and_runs(tmp_path, version, source):
    make_with_conda(conda_prefix(version) / ".made")
    python, requirement = python_of(version, "conda-forge"), source(tmp_path / "source")
    options = {"CMAKE_ARGS": UNOPTIMISED, "PATH": os.environ["PATH"]}
    Installation(python, tmp_path, requirement, **options).check()
