import pytest
from support.forker import Forker
from support.ranks import rank_forker  # noqa: F401


@pytest.fixture(scope="session")
def torch_rank_forker():
    # The first optimizer of a process imports torch._dynamo, which takes seconds.
    with Forker("support.ranks", "torch._dynamo", "torch.testing") as forker:
        yield forker
