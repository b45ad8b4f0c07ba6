"""Cross-compile for aarch64, and run two ranks under QEMU with Debian's Python for it.

Emulation shows that the code builds and is right, but not how a real processor orders memory.
"""

import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.installs import PROJECT, ROOT, SECONDS, SMOKE, UNOPTIMISED, require, run

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(SECONDS)]


def unpack_python(folder):
    """Fetch with apt state of our own, so that the system learns of no new architecture."""
    for part in ("lists/partial", "archives/partial", "root"):
        (folder / part).mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::Cache": folder,
        "Dir::State": folder,
        "Dir::State::status": folder / "status",
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    wanted = ["python3", "python3-distutils", "libpython3-dev", "libstdc++6"]
    run(*apt, "install", "--download-only", "--no-install-recommends", *wanted)
    for package in folder.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, folder / "root")
    return folder / "root"


def emulated_python(root, site):
    script = site.parent / "python"
    words = ["qemu-aarch64", "-L", root, "-E", f"PYTHONPATH={site}", root / "usr/bin/python3"]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    script.chmod(0o755)
    return script


def test_it_builds_and_runs_on_aarch64(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64", "apt-get", "cmake", "ninja")
    root, site, build = unpack_python(tmp_path / "apt"), tmp_path / "site", tmp_path / "build"
    python = emulated_python(root, site)
    version = run(python, "-c", "import platform; print(platform.python_version())").strip()
    pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", f"--target={site}"]
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
    packages = ["nanobind", *PROJECT["project"]["dependencies"]]
    run(*pip, *platforms, f"--python-version={version}", "--no-compile", *packages)
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        f"-DCMAKE_CXX_FLAGS=-Werror -idirafter {root}/usr/include",
        f"-DPython_EXECUTABLE={python}",
    ]
    run("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options, *UNOPTIMISED)
    run("cmake", "--build", build)
    package = site / "tensorwire"
    shutil.copytree(ROOT / "src/tensorwire", package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(next(build.glob("_core*.so")), package)

    for transport in ("auto", "tcp"):
        job = {"WORLD_SIZE": 2, "TENSORWIRE_TRANSPORT": transport}
        job["TENSORWIRE_STORE"] = f"file://{tmp_path}/{transport}"
        with ThreadPoolExecutor() as pool:
            ranks = [pool.submit(run, python, SMOKE, RANK=rank, **job) for rank in (0, 1)]
            assert all(rank.result().endswith("on aarch64\n") for rank in ranks)
