import pytest
from support.forker import Forker
from support.isolation import no_launcher  # noqa: F401
from support.redis_server import redis_port  # noqa: F401


@pytest.fixture(scope="session")
def forker():
    with Forker("numpy.random", "tensorwire.compat.pygloo", "support.ranks") as forker:
        yield forker
