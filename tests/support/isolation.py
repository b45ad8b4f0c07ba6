"""A fixture for tests that read launchers' variables in this very process."""

import pytest
from support.children import launcher_variables


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in launcher_variables():
        monkeypatch.delenv(name)
