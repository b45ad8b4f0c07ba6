"""Installs that compile, in pip's own build environment. The wheel's checks cover Python 3.11."""

import shutil

import pytest
from support.installs import (
    ROOT,
    SECONDS,
    UNOPTIMISED,
    build_sdist,
    install_and_use,
    python_of,
    run,
    source_files,
)

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(SECONDS)]


def git_url(folder):
    """A repository of the working tree as it stands."""
    for name in source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Copy the sources", cwd=folder)
    return f"git+file://{folder}"


@pytest.mark.parametrize(("version", "source"), [("3.12", build_sdist), ("3.13", git_url)])
def test_it_builds_installs_and_runs(tmp_path, version, source):
    python = python_of(version)
    options = {"CMAKE_ARGS": " ".join(UNOPTIMISED), "SKBUILD_BUILD_DIR": ""}
    install_and_use(python, tmp_path, source(tmp_path / "source"), **options)
