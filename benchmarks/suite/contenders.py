"""The libraries that are measured, and how each is installed and started on loopback alone."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Contender:
    name: str
    interface: str  # a key of `libraries.JOIN`
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    wheel: str = ""  # an MPI's name on PyPI
    mpiexec: str = ""
    python: str = sys.executable
    isolated: bool = True  # whether it gets a network of its own


_OPEN_MPI = "--allow-run-as-root --oversubscribe --mca pml ob1"

TENSORWIRE = Contender("tensorwire", "tensorwire")
NO_ATTACH = Contender("tensorwire", "tensorwire", {"TENSORWIRE_CROSS_MEMORY": "0"})
OVER_TCP = Contender("tensorwire", "tensorwire", {"TENSORWIRE_TRANSPORT": "tcp"})
BACKEND = Contender("tensorwire", "torch-tensorwire")
GLOO = Contender("gloo", "torch-gloo", {"GLOO_SOCKET_IFNAME": "lo"})
COMPAT_PYGLOO = Contender("tensorwire", "compat-pygloo")
PYGLOO = Contender("pygloo", "pygloo", python=os.path.abspath(os.environ.get("PYGLOO_PYTHON", "")))
# One process that joins nothing. Its workloads bring their own peers, or need none.
ALONE = Contender("tensorwire", "none", isolated=False)
# It stays in the caller's network, where `tc` can limit the rate, and keeps the caller's rights.
UNCONFINED = Contender("tensorwire", "tensorwire", isolated=False)
OPEN_MPI = Contender("Open MPI", "mpi", {}, "openmpi", f"{_OPEN_MPI} --mca btl self,sm")
OPEN_MPI_TCP = Contender(
    "Open MPI", "mpi", {}, "openmpi", f"{_OPEN_MPI} --mca btl self,tcp --mca btl_tcp_if_include lo"
)
MPICH = Contender(
    "MPICH",
    "mpi",
    {"FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo", "UCX_TLS": "sm,self"},
    "mpich",
    "-hosts 127.0.0.1 -iface lo",
)
INTEL_MPI = Contender(
    "Intel MPI",
    "mpi",
    {"I_MPI_FABRICS": "shm", "I_MPI_HYDRA_IFACE": "lo", "FI_TCP_IFACE": "lo"},
    "impi-rt",
    "-hosts 127.0.0.1",
)
# Intel publishes no wheel for other processors.
MPIS = (OPEN_MPI, MPICH, INTEL_MPI) if platform.machine() == "x86_64" else (OPEN_MPI, MPICH)


def launcher(contender: Contender, ranks: int, folder: Path) -> list[str]:
    """The command that runs `python` as each rank. Python's arguments follow it."""
    if contender == ALONE:
        return [contender.python]
    if not contender.wheel:
        run = ["-m", "tensorwire", "run", "-n", str(ranks), "--no-python"]
        return [sys.executable, *run, contender.python]
    programs = install(contender.wheel, folder) / "bin"
    options = [*contender.mpiexec.split(), "-n", str(ranks)]
    return [str(programs / "mpiexec"), *options, str(programs / "python")]


@functools.cache
def loopback_only() -> list[str]:
    """A prefix that gives a command a network of its own, where the system allows one.

    The options above keep the traffic on loopback, but mpiexec still listens on every interface.
    """
    as_root = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") and not subprocess.run([*prefix, "true"], check=False).returncode:
        return prefix
    print("No network namespace: mpiexec will listen on the host's interfaces.", file=sys.stderr)
    return []


def install(wheel: str, folder: Path) -> Path:
    """Give an MPI an environment of its own, because they all ship a libmpi and an mpiexec."""
    home = folder / f"{wheel}-{sys.implementation.cache_tag}"
    # Written last. It lends the environment our NumPy and torch, so that all run the same ones.
    link = _packages(home) / "arrays.pth"
    if not link.exists():
        print(f"Installing {wheel} and mpi4py in {home}", file=sys.stderr)
        venv.create(home, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(home / "bin" / "python"), "install"]
        options = ["--quiet", "--disable-pip-version-check", "--only-binary", ":all:"]
        subprocess.run([*pip, *options, wheel, "mpi4py"], check=True, stdout=sys.stderr)
    link.write_text(sysconfig.get_path("platlib"))
    return home


def versions(folder: Path) -> dict[str, str]:
    """Of everything measured that is installed."""
    wanted = {"tensorwire", "numpy", "torch", "mpi4py", *(mpi.wheel for mpi in MPIS)}
    paths = [str(_packages(home)) for home in folder.glob(f"*-{sys.implementation.cache_tag}")]
    find = functools.partial(importlib.metadata.distributions, path=[*paths, *sys.path])
    return {name: package.version for name in sorted(wanted) for package in find(name=name)}


def _packages(home: Path) -> Path:
    return Path(sysconfig.get_path("platlib", "venv", {"base": home, "platbase": home}))
