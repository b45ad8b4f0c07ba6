import importlib.util

import pytest
from support.ranks import torch_rank_forker  # noqa: F401


@pytest.fixture(autouse=True)
def needs_a_gpu():
    torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("the GPU tests need CuPy")
