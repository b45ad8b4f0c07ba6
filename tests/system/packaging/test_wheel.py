"""The wheel and the sdist. With SKBUILD_BUILD_DIR set to an earlier build, nothing is compiled."""

import json
import sys
import tarfile
import zipfile

import pytest
from support.installs import (
    PROJECT,
    ROOT,
    SECONDS,
    build_sdist,
    install_and_use,
    run,
    source_files,
)

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(SECONDS)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_the_package_its_types_and_the_licence_and_no_more(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    sources = {name.removeprefix("src/") for name in source_files() if name.startswith("src/")}
    assert {"tensorwire/py.typed", "tensorwire/_core.pyi"} <= sources <= names
    (built,) = (name for name in names - sources if ".dist-info/" not in name)
    assert built.startswith("tensorwire/_core.") and built.endswith(".so")
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_sdist_has_every_source_file_and_nothing_built(tmp_path):
    with tarfile.open(build_sdist(tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == {*source_files(), "PKG-INFO"}


@pytest.mark.parametrize("dependencies", ["newest", "oldest"])
def test_the_wheel_runs_outside_the_checkout(wheel, tmp_path, dependencies):
    declared = PROJECT["project"]["dependencies"]
    pins = [one.replace(">=", "==") for one in declared] if dependencies == "oldest" else []
    if pins and sys.version_info >= (3, 12):
        pytest.skip("the oldest dependencies have wheels for Python 3.11 only")
    programs = install_and_use(sys.executable, tmp_path, wheel, *pins)

    def tensorwire(*arguments):
        return run(programs / "tensorwire", *arguments, cwd=tmp_path)

    assert "--trace" in tensorwire("run", "--help")
    assert "numpy" in tensorwire("doctor")
    assert json.loads(tensorwire("bench", "--json", "--sizes=8", "--seconds=0.001"))["verified"]
    assert "ranks" in json.loads(tensorwire("status", "--json"))
