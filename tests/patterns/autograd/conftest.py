import pytest
from support.forker import Forker


@pytest.fixture(scope="session")
def torch_rank_forker():
    # backward(gradient) imports this on first use, which takes seconds.
    with Forker("support.ranks", "torch.fx.experimental.symbolic_shapes") as forker:
        yield forker
