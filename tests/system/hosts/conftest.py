import contextlib

import pytest
from support.hosts import Network


@pytest.fixture
def network():
    """Makes a `Network` that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Network(*args, **options))
