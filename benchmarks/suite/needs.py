"""What some cases need beyond this environment. Each check names what is missing, if any."""

import os
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.suite.contenders import PYGLOO, loopback_only


def gpu() -> str | None:
    found = find_spec("torch") and import_module("torch").cuda.is_available()
    return None if found else "a CUDA GPU, and torch finds none"


def nccl() -> str | None:
    return gpu() or (None if find_spec("cupy") else "CuPy, which is not installed")


def distilgpt2_file() -> str | None:
    hub = import_module("huggingface_hub")
    found = hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    return found if isinstance(found, str) else None


def distilgpt2() -> str | None:
    if find_spec("huggingface_hub") and find_spec("safetensors") and distilgpt2_file():
        return None
    return "distilgpt2's weights and safetensors, which `make test` installs"


def pygloo() -> str | None:
    probe = [PYGLOO.python, "-c", "import numpy, pygloo"]
    if os.path.isfile(PYGLOO.python) and not subprocess.run(probe, check=False).returncode:
        return None
    return "PYGLOO_PYTHON to name a Python 3.10 with pygloo and NumPy, as `make bench-pygloo` does"


def ray() -> str | None:
    """Ray contacts public addresses when left to itself, so no other cluster will do."""
    if "TEST_RAY_CLUSTER" in os.environ:
        return None
    return "the Ray cluster on test hosts that `make bench-ray` starts, as root"


def own_network() -> str | None:
    """NIXL ships clients for etcd and for cloud storage, so it never runs with a route."""
    return None if loopback_only() else "a network namespace, which `unshare` could not make"


def openssl() -> str | None:
    return None if shutil.which("openssl") else "the `openssl` program, to make a certificate"


def hosts() -> str | None:
    if not find_spec("pytest"):
        return "pytest for the test hosts; `make test` installs it"
    try:
        with network(0):
            return None
    except import_module("pytest").skip.Exception as obstacle:
        return f"test hosts, and {obstacle}"


def network(count: int) -> Any:
    """The tests' network namespaces, which have no route to anywhere else."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    return import_module("support.hosts").Network(count)
