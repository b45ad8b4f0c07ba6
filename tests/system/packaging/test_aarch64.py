"""The aarch64 wheels: two ranks under QEMU, with conda-forge's Python and glibc 2.28.

Emulation shows that the code builds and is right, but not how a real processor orders memory.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.installs import (
    BUILD,
    PATHS,
    SECONDS,
    SMOKE,
    conda_prefix,
    manylinux_wheel,
    run,
)
from support.programs import need

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(SECONDS)]

SYSROOT = BUILD / "conda/gcc/aarch64/aarch64-conda-linux-gnu/sysroot"


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14", "3.14t"])
def test_the_wheel_runs_on_aarch64(tmp_path, version):
    need("qemu-aarch64")
    wheel, site = manylinux_wheel(version, tmp_path, "aarch64"), tmp_path / "site"
    target = [f"--python-version={version.removesuffix('t')}", f"--abi={wheel.name.split('-')[3]}"]
    target += [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
    pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--no-compile"]
    run(*pip, *target, f"--target={site}", wheel)
    python = ["qemu-aarch64", "-L", SYSROOT, conda_prefix(version, "aarch64") / "bin/python3"]

    for number, settings in enumerate(PATHS):
        job = {"WORLD_SIZE": 2, "TENSORWIRE_STORE": f"file://{tmp_path}/{number}", **settings}
        with ThreadPoolExecutor() as pool:
            ranks = [
                pool.submit(run, *python, SMOKE, RANK=rank, PYTHONPATH=site, **job)
                for rank in (0, 1)
            ]
            assert all(rank.result().endswith("on aarch64\n") for rank in ranks)
