"""The processes that ranks are forked from. Each starts when a test first asks for it."""

import contextlib
import importlib.util

import pytest
from support.forker import Forker
from system.gpu.deadline import BoundedForker

_WARM = ("support.ranks", "numpy.random", "hypothesis.extra.numpy")


def _need_torch():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")


@pytest.fixture(scope="session")
def rank_forker():
    with Forker(*_WARM, "asyncio", "ml_dtypes") as forker:
        yield forker


@pytest.fixture(scope="session")
def torch_rank_forker():
    _need_torch()
    with Forker(*_WARM, "torch") as forker:
        yield forker


@pytest.fixture(scope="session")
def training_forker():
    """With what the first optimizer and the first `backward(gradient)` take seconds to import."""
    _need_torch()
    lazy = "torch._dynamo", "torch.fx.experimental.symbolic_shapes", "torch.testing"
    with Forker("support.ranks", *lazy) as forker:
        yield forker


@pytest.fixture(scope="session")
def gpu_forker():
    """Without hypothesis, which a machine with a GPU may lack."""
    torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("the GPU tests need CuPy")
    with contextlib.closing(BoundedForker("support.ranks", "torch")) as forker:
        yield forker


@pytest.fixture(scope="session")
def pygloo_forker():
    with Forker("support.ranks", "numpy.random", "tensorwire.compat.pygloo") as forker:
        yield forker


def _with_communicator(place, fn, *args):
    import tensorwire as tw

    with tw.init(place.rank, place.size, f"file://{place.folder}/store", timeout=100) as comm:
        comm.meet = place.meet
        return fn(comm, *args)


@pytest.fixture(scope="session")
def run_comm():
    """`run_comm(size, fn, *args)` returns each rank's `fn(comm, *args)`."""
    with Forker("numpy", "numpy.testing", "ml_dtypes", "tensorwire") as forker:
        yield lambda size, *call, **options: forker.run(size, _with_communicator, *call, **options)
