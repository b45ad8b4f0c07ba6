"""The manual's snippets, for the tests that run them.

The line above each block of Python or shell says who runs it:

    <!-- test: test_filling_a_tree -->      that test, through the `snippets` fixture
    <!-- not run: it needs a GPU -->        nobody, for this reason
"""

import re
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(
    r"^(?: *<!-- (?:test: (?P<test>\w+)|not run: (?P<excuse>.+)) -->\n)?"
    r"(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    test: str | None
    excuse: str | None


def blocks_in(text, name):
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("language")) + 1
        code = textwrap.dedent(found["code"])
        yield Block(f"{name}:{line}", found["language"], code, found["test"], found["excuse"])


@cache
def blocks():
    return [one for page in PAGES for one in blocks_in(page.read_text(), page.relative_to(ROOT))]


def code_for(test):
    """The text of each block that names this test, in the manual's order."""
    found = [block.code for block in blocks() if block.test == test]
    assert found, f"no block of the manual names {test}"
    return found


def run_fragment(snippets, **names):
    """Run the one block with the names that its page takes for granted. Returns all its names."""
    exec(*snippets, names)
    return names


@pytest.fixture
def snippets(request):
    return code_for(request.node.originalname)
