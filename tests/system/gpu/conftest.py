import contextlib
import importlib.util

import pytest
from system.gpu.deadline import BoundedForker


@pytest.fixture(scope="session")
def torch_rank_forker():
    """The other suites' one also needs hypothesis, which a machine with a GPU may lack."""
    with contextlib.closing(BoundedForker("support.ranks", "torch")) as forker:
        yield forker


@pytest.fixture(autouse=True)
def needs_a_gpu():
    torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("the GPU tests need CuPy")
