"""What `make wheels` builds for this machine, installed where there is no compiler."""

import platform
import re
import tarfile
import zipfile

import pytest
from support.installs import (
    BUILD,
    SECONDS,
    THREADS_AND_INTERRUPTS,
    Installation,
    build_sdist,
    make_with_conda,
    manylinux_wheel,
    python_of,
    run,
    source_files,
)
from support.programs import need

pytestmark = pytest.mark.timeout(SECONDS)


def case(version, source, suite):
    return pytest.param(version, source, marks=getattr(pytest.mark, suite))


@pytest.fixture
def wheel(tmp_path):
    return manylinux_wheel("3.11", tmp_path)


@pytest.mark.wheel
def test_the_wheel_has_the_package_its_types_and_the_licence_and_no_more(wheel):
    assert wheel.name.endswith(f"-cp311-cp311-manylinux_2_28_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    sources = {name.removeprefix("src/") for name in source_files() if name.startswith("src/")}
    assert {"tensorwire/py.typed", "tensorwire/_core.pyi"} <= sources <= names
    (built,) = (name for name in names - sources if ".dist-info/" not in name)
    assert built.startswith("tensorwire/_core.") and built.endswith(".so")
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.wheel
def test_the_module_keeps_its_cpp_library_to_itself_and_names_no_folder(wheel, tmp_path):
    need("readelf", "nm")
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".so"))
        module = archive.extract(name, tmp_path)
    dynamic = run("readelf", "--dynamic", module)
    assert "libc.so.6" in dynamic and not re.search(r"RPATH|RUNPATH|libstdc\+\+", dynamic)
    assert run("nm", "--dynamic", "--defined-only", module).split()[2::3] == ["PyInit__core"]


@pytest.mark.wheel
def test_the_sdist_has_every_source_file_and_nothing_built(tmp_path):
    with tarfile.open(build_sdist(tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == {*source_files(), "PKG-INFO"}


@pytest.mark.parametrize(
    ("version", "source"),
    [
        case("3.11", "pyenv", "wheel"),
        case("3.14", "conda-forge", "wheel"),
        case("3.11", "conda-forge", "packaging"),
        case("3.12", "pyenv", "packaging"),
        case("3.12", "conda-forge", "packaging"),
        case("3.13", "pyenv", "packaging"),
        case("3.13", "conda-forge", "packaging"),
        case("3.14", "pyenv", "packaging"),
    ],
)
def test_the_wheel_runs_outside_the_checkout(tmp_path, version, source):
    wheel = manylinux_wheel(version, tmp_path)
    Installation(python_of(version, source), tmp_path, wheel).check()


@pytest.mark.parametrize(
    ("version", "source"),
    [
        case("3.14", "conda-forge", "wheel"),
        case("3.12", "conda-forge", "packaging"),
        case("3.13", "conda-forge", "packaging"),
    ],
)
def test_our_tests_of_threads_and_interrupts_pass(tmp_path, version, source):
    wheel = manylinux_wheel(version, tmp_path)
    Installation(python_of(version, source), tmp_path, wheel).run_our_tests(*THREADS_AND_INTERRUPTS)


@pytest.mark.wheel
@pytest.mark.parametrize("version", ["1.1.1", "4"])
def test_the_wheel_encrypts_with_the_openssl_of_older_and_newer_systems(wheel, tmp_path, version):
    prefix = conda_openssl(version)
    installed = Installation(python_of("3.11", "conda-forge"), tmp_path, wheel)
    # This system has OpenSSL 3 as well, which would be found first.
    (folder := tmp_path / "hiding").mkdir()
    (folder / "sitecustomize.py").write_text(
        "from tensorwire._bootstrap.net import tls\n"
        "tls.LIBRARIES = [name.replace(b'.so.3', b'.absent') for name in tls.LIBRARIES]\n"
    )
    verdict, detail = installed.findings(PYTHONPATH=folder, LD_LIBRARY_PATH=prefix / "lib")[
        "encryption"
    ]
    assert verdict == "yes" and f"OpenSSL {version}" in detail


def conda_openssl(version):
    prefix = BUILD / "conda/openssl" / version
    make_with_conda(prefix / ".made")
    return prefix
