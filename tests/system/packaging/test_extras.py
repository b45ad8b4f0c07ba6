"""Importing an adapter without its package says what to install."""

import re
import shlex
import subprocess
import sys

import pytest
from support.installs import PROJECT, ROOT, source_files

from tensorwire import lowlevel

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
def test_the_error_names_what_the_extra_has(statement, extra):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, statement], capture_output=True, text=True
    )
    advice = shlex.split(done.stderr.splitlines()[-1].rpartition(": ")[2])
    assert advice == ["pip", "install", *PROJECT["project"]["optional-dependencies"][extra]]


def test_an_extra_that_the_metadata_lacks_is_installed_from_a_clone():
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[new\]' in a clone"):
        lowlevel.require("an_absent_package", "new", "this")


def test_nothing_tells_people_to_install_us_by_name():
    """That name is not ours on any index, so it could fetch a stranger's package."""
    by_name = re.compile(r"tensorwire\[|install\s+['\"]?tensorwire(?![-\w])")
    files = [ROOT / name for name in source_files() if name.endswith((".md", ".py", ".cpp"))]
    assert [file for file in files if by_name.search(file.read_text())] == []
