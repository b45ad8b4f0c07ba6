"""The stand-in for CuPy has nothing that the real packages lack: `make test-cupy`.

The product runs on that stand-in in the other tests, so this checks every call that it makes.
"""

import importlib
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
from support.forker import Forker

pytestmark = pytest.mark.cupy


def names_in(signature):
    """The parameters of a signature that Cython wrote, such as `f(self, size_t n, x=None)`."""
    listed = re.search(r"\((.*?)\)( ->.*)?$", signature)[1]
    return [one.split("=")[0].split(":")[0].split()[-1] for one in listed.split(",") if one]


def parameters(function):
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        names = []
    if not names or names[0] in ("args", "_"):
        line = (function.__doc__ or "").strip().partition("\n")[0]
        names = names_in(line) if "(" in line else names
    return [name for name in names if name != "self"]


def public(kind):
    return [name for name in vars(kind) if not name.startswith("_")]


def compare_all_but_nccl(_, folder, major):
    sys.path.insert(0, str(folder))
    from support.simulator import cupy as stand_in

    assert importlib.import_module("cupy").__version__.startswith(f"{major}.")
    pairs = []
    for module, members in stand_in.modules(major).items():
        for name, ours in members.items() if module != "cupy.cuda.nccl" else ():
            theirs = getattr(importlib.import_module(module), name)
            if ours is not stand_in.ndarray:  # Only CuPy calls its constructor.
                pairs.append((name, ours, theirs))
            for attribute in public(ours) if inspect.isclass(ours) else ():
                pairs.append((attribute, getattr(ours, attribute), getattr(theirs, attribute)))
    for name, ours, theirs in pairs:
        if isinstance(ours, int):
            assert ours == theirs, name
        elif callable(ours):
            wanted = parameters(ours)
            assert parameters(theirs)[: len(wanted)] == wanted, name
    cuda = sys.modules["cupy.cuda"]
    assert (cuda.Stream.null.ptr, cuda.Stream.null.device_id) == (0, -1)
    assert hasattr(cuda.Stream, "from_external") == (major >= 14)
    assert hasattr(cuda.MemoryPointer, "ptr") and hasattr(cuda.Device, "id")
    return len(pairs)


def say_what_is_missing(_, folder):
    sys.path.insert(0, str(folder))
    import tensorwire as tw
    from tensorwire.cuda import NcclCommunicator

    with tw.init(0, 1) as comm, pytest.raises(tw.Error, match="needs a GPU"):
        NcclCommunicator(comm)


@pytest.fixture(scope="module")
def forker():
    with Forker("tensorwire") as forker:
        yield forker


@pytest.fixture(params=[13, 14])
def major(request):
    return request.param


@pytest.fixture
def folder(major):
    return max(Path(os.environ["CUPY_FOLDERS"]).resolve().glob(f"{major}.*"))


def test_arrays_streams_and_memory(forker, folder, major):
    assert forker.run(1, compare_all_but_nccl, folder, major)[0] > 20


def test_nccl(folder, major):
    """Its module loads only beside the NCCL library, so the signatures are read from its file."""
    from support.simulator import nccl

    (file,) = folder.glob("cupy_backends/cuda/libs/nccl.*.so")
    lines = [line.decode() for line in re.findall(rb"[\w.]+\([ -~]*\)", file.read_bytes())]
    real = {line.partition("(")[0]: line for line in lines}
    kind = nccl.NcclCommunicator
    calls = {f"NcclCommunicator.{name}": getattr(kind, name) for name in public(kind)}
    calls |= {name: one for name, one in nccl.members(major).items() if inspect.isfunction(one)}
    for name, ours in calls.items():
        assert names_in(real[name]) == list(inspect.signature(ours).parameters), name
    assert names_in(real["NcclCommunicator"])[:3] == parameters(kind)
    assert f"{nccl.State.id_type.__name__} commId" in real["NcclCommunicator"]
    assert "available = " in (folder / "cupy/cuda/nccl.py").read_text()


def test_without_a_gpu_it_says_so(forker, folder):
    forker.run(1, say_what_is_missing, folder, env={"CUDA_VISIBLE_DEVICES": ""})
