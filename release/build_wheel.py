"""Build one manylinux_2_28 wheel without a container. `make wheels` sets up what this is given.

Each is built as a cross-compile is, against its target's headers of Python and NumPy.
docs/maintainers/releasing.md gives the reasons for the flags.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
EXPORTS = ROOT / "release/exports.map"
GLIBC = (2, 28)
POLICY = "manylinux_{}_{}".format(*GLIBC)


def run(*command: object, **variables: object) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    words = [*map(str, command)]
    return subprocess.run(
        words, env=environment, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def compiled(arch: str, host: Path, target: Path, compilers: Path, work: Path) -> Path:
    headers = only(target, "include/python3*")
    abi = headers.name.removeprefix("python").replace(".", "")
    # Not pip's own build environment, whose random path would defeat ccache.
    run(host / "bin/python", "-m", "venv", work / "tools")
    pip = [work / "tools/bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    run(*pip, "install", "--no-compile", *needs)
    numpy = [f"--platform={POLICY}_{arch}", "--only-binary=:all:", "--no-compile", "numpy"]
    run(*pip, "install", f"--target={work}/numpy", *numpy)
    definitions = {
        "Python_INCLUDE_DIR": headers,
        "Python_NumPy_INCLUDE_DIR": work / "numpy/numpy/_core/include",
        "CMAKE_CXX_COMPILER_LAUNCHER": compilers / "bin/ccache",  # All Pythons share the core.
    }
    run(
        *(*pip, "wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={work}/compiled", ROOT),
        *(f"-Ccmake.define.{name}={value}" for name, value in definitions.items()),
        CCACHE_DIR=compilers / "cache",
        CXX=compilers / f"bin/{arch}-conda-linux-gnu-g++",
        CXXFLAGS="",
        LDFLAGS=shlex.join(["-static-libstdc++", f"-Wl,--version-script={EXPORTS}"]),
        SETUPTOOLS_EXT_SUFFIX=f".cpython-{abi}-{arch}-linux-gnu.so",
        _PYTHON_HOST_PLATFORM=f"linux-{arch}",
    )
    return only(work, "compiled/*.whl")


def finished(wheel: Path, arch: str, work: Path) -> Path:
    """Tagged, and without the RPATH of the compiler's own folder that conda-forge's gcc adds."""
    run("wheel", "unpack", f"--dest={work}/unpacked", wheel)
    run("patchelf", "--remove-rpath", only(work, "unpacked/*/tensorwire/_core.*.so"))
    run("wheel", "pack", f"--dest-dir={wheel.parent}", only(work, "unpacked/*"))
    run("wheel", "tags", "--remove", f"--platform-tag={POLICY}_{arch}", wheel)
    return only(wheel.parent, "*.whl")


def audit(wheel: Path, arch: str) -> None:
    """`auditwheel repair` would hide a stray library by copying it in, and cannot be told a foreign
    platform. So this asks for the oldest policy that the wheel meets as it is."""
    met = json.loads(run("auditwheel", "show", "--json", wheel))["overall_tag"]
    if met not in (f"manylinux_2_{minor}_{arch}" for minor in range(GLIBC[1] + 1)):
        sys.exit(f"{wheel.name} is only {met}:\n{run('auditwheel', 'show', wheel)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True, choices=["x86_64", "aarch64"])
    for name, meaning in {
        "host": "a conda environment with the Python to build for, which runs on this machine",
        "target": "one with the same Python for --arch, of which only the headers are used",
        "compilers": "one with gcc for --arch, its sysroot and ccache",
        "output": "a folder for the wheel, which must not exist yet",
    }.items():
        parser.add_argument(
            f"--{name}", required=True, type=lambda text: Path(text).absolute(), help=meaning
        )
    given = parser.parse_args()
    work = given.output / "work"
    work.mkdir(parents=True)
    wheel = compiled(given.arch, given.host, given.target, given.compilers, work)
    wheel = finished(wheel, given.arch, work)
    audit(wheel, given.arch)
    print(shutil.move(wheel, given.output))
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
