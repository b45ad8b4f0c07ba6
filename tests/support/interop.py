"""Fixtures of `make test-interop`, whose environment has Ray, Paddle, JAX and the trainers."""

import os

import pytest
from support.forker import Forker


@pytest.fixture(scope="session")
def interop_forker():
    """Neither library starts its threads until it is used, so both can be forked."""
    with Forker("support.ranks", "numpy.random", "jax", "tensorwire.compat.paddle") as forker:
        yield forker


@pytest.fixture(scope="session")
def test_host():
    if "TEST_RAY_CLUSTER" not in os.environ:
        pytest.skip("needs the test hosts of `make test-interop`, which needs root")


@pytest.fixture(scope="session")
def cluster(test_host):
    """Never a Ray of our own making: one started with its defaults contacts public addresses."""
    import ray

    ray.init(os.environ["RAY_ADDRESS"], _node_ip_address=os.environ["RAY_ADDRESS"].split(":")[0])
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def actors(cluster):
    """Two on the first node and one on the second. They are slow to start, so tests share them."""
    from support.ray_actors import start

    return [start("host0"), start("host0"), start("host1")]


@pytest.fixture
def group(actors):
    import tensorwire.ray

    with tensorwire.ray.connect(actors) as group:
        yield group
