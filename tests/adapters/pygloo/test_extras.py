"""Importing an adapter without its package says which extra to install."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib, sys
sys.modules.update(dict.fromkeys(["ray", "paddle", "jax", "torch", "redis"]))
from tensorwire.compat import pygloo
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("statement", "extra"),
    [
        ("import tensorwire.ray", "ray"),
        ("import tensorwire.compat.paddle", "paddle"),
        ("import tensorwire.torch", "torch"),
        ("pygloo.rendezvous.RedisStore('127.0.0.1', 1)", "redis"),
    ],
)
def test_the_error_names_the_extra(statement, extra):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, statement], capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1].endswith(f"pip install 'tensorwire[{extra}]'")
