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
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Contender:
    name: str
    interface: str  # a key of `JOIN` in `libraries`, `pairs` or `services`
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    wheel: str = ""  # its name on PyPI, if it is installed on first use
    mpiexec: str = ""
    python: str = sys.executable
    isolated: bool = True  # whether it gets a network of its own
    dependencies: bool = True  # whether pip installs what the wheel asks for
    hosts: tuple[int, ...] = ()  # the test host of each rank; without any, all run on this one


_OPEN_MPI = "--allow-run-as-root --oversubscribe --mca pml ob1"

TENSORWIRE = Contender("tensorwire", "tensorwire")
NO_ATTACH = Contender("tensorwire", "tensorwire", {"TENSORWIRE_CROSS_MEMORY": "0"})
OVER_TCP = Contender("tensorwire", "tensorwire", {"TENSORWIRE_TRANSPORT": "tcp"})
OVER_TLS = Contender(
    "tensorwire", "tensorwire", {"TENSORWIRE_TRANSPORT": "tcp", "TENSORWIRE_ENCRYPT": "on"}
)
ELASTIC = replace(TENSORWIRE, interface="tensorwire-elastic")
ELASTIC_OVER_TCP = replace(OVER_TCP, interface="tensorwire-elastic")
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
ICEORYX2 = Contender("iceoryx2", "iceoryx2", {"IOX2_LOG_LEVEL": "error"}, "iceoryx2")
PYZMQ = Contender("pyzmq", "pyzmq", {}, "pyzmq")
GRPC = Contender("gRPC", "grpc-service", {}, "grpcio")
# The module cannot choose among the ciphers of TLS 1.3, but OpenSSL's configuration can.
PYTHON_SSL = Contender(
    "Python's ssl", "ssl", {"OPENSSL_CONF": str(Path(__file__).with_name("openssl.cnf"))}
)
NIXL = Contender(
    "NIXL",
    "nixl",
    {
        "UCX_TLS": "sm,self",
        # NIXL asks for error handling, and without this UCX would rule out shared memory.
        "UCX_MM_ERROR_HANDLING": "y",
        "NIXL_TELEMETRY_ENABLE": "n",
        "NIXL_LOG_LEVEL": "ERROR",
    },
    "nixl-cu12",
    dependencies=False,  # It asks for torch, which would bring CUDA. It runs without either.
)


def services(over_tcp: bool) -> list[Contender]:
    """Ours, and then the rivals'."""
    settings = {"SERVICE_OVER_TCP": "1", "TENSORWIRE_TRANSPORT": "tcp"} if over_tcp else {}
    return [
        replace(TENSORWIRE, interface="tensorwire-service", environment=settings),
        replace(PYZMQ, interface="pyzmq-service", environment=settings),
        replace(GRPC, environment=settings),
    ]


def launcher(contender: Contender, ranks: int, folder: Path) -> list[str]:
    """The command that runs `python` as each rank. Python's arguments follow it."""
    python = contender.python
    if contender == ALONE:
        return [python]
    if contender.wheel:
        python = str(install(contender, folder) / "bin" / "python")
    if contender.hosts:
        placement = ",".join(map(str, contender.hosts))
        return [sys.executable, "-m", "benchmarks.suite.on_hosts", placement, python]
    if contender.mpiexec:
        mpiexec = str(Path(python).with_name("mpiexec"))
        return [mpiexec, *contender.mpiexec.split(), "-n", str(ranks), python]
    return [sys.executable, "-m", "tensorwire", "run", "-n", str(ranks), "--no-python", python]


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


def install(contender: Contender, folder: Path) -> Path:
    """Give a rival an environment of its own. The MPIs all ship a libmpi and an mpiexec."""
    home = folder / f"{contender.wheel}-{sys.implementation.cache_tag}"
    wheels = [contender.wheel, "mpi4py"] if contender.mpiexec else [contender.wheel]
    # Written last. It lends the environment our NumPy and torch, so that all run the same ones.
    link = _packages(home) / "arrays.pth"
    if not link.exists():
        print(f"Installing {' and '.join(wheels)} in {home}", file=sys.stderr)
        venv.create(home, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(home / "bin" / "python"), "install"]
        options = ["--quiet", "--disable-pip-version-check", "--only-binary", ":all:"]
        options += [] if contender.dependencies else ["--no-deps"]
        subprocess.run([*pip, *options, *wheels], check=True, stdout=sys.stderr)
    link.write_text(sysconfig.get_path("platlib"))
    return home


def versions(folder: Path) -> dict[str, str]:
    """Of everything measured that is installed."""
    rivals = (*MPIS, ICEORYX2, NIXL, PYZMQ, GRPC)
    wanted = {"tensorwire", "numpy", "torch", "mpi4py", *(rival.wheel for rival in rivals)}
    paths = [str(_packages(home)) for home in folder.glob(f"*-{sys.implementation.cache_tag}")]
    find = functools.partial(importlib.metadata.distributions, path=[*paths, *sys.path])
    return {name: package.version for name in sorted(wanted) for package in find(name=name)}


def _packages(home: Path) -> Path:
    return Path(sysconfig.get_path("platlib", "venv", {"base": home, "platbase": home}))
