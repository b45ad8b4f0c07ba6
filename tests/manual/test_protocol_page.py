"""The page on the wire protocol keeps up with the headers."""

import re

import pytest
from support.manual import ROOT, blocks_in

PROTOCOL = ROOT / "native/protocol"
PAGE = (ROOT / "docs/maintainers/protocol.md").read_text()
DIAGRAMS = "".join(block.code for block in blocks_in(PAGE, "protocol.md"))


def constants_in(text):
    return set(re.findall(r"\bk[A-Z]\w*", text))


def enumerators(header, enum):
    code = re.sub(r"//.*", "", (PROTOCOL / header).read_text())
    names = constants_in(re.search(rf"enum class {enum}\b[^{{]*{{([^}}]*)}}", code)[1])
    assert names
    return names


@pytest.mark.parametrize("enum", ["FrameType", "Route"])
def test_every_frame_and_route_has_a_row(enum):
    rows = set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE))
    assert enumerators("frames.hpp", enum) - rows == set()


def test_every_stage_has_a_box_in_a_diagram():
    boxes = set(re.findall(r"\| +(\w+) +(?=\|)", DIAGRAMS))
    assert enumerators("message.hpp", "Stage") - boxes == set()


def test_every_constant_and_step_on_the_page_is_in_the_code():
    code = "".join(file.read_text() for file in PROTOCOL.rglob("*.[ch]pp"))
    steps = set(re.findall(r"\b[a-z]+_\w+", DIAGRAMS))
    assert (constants_in(PAGE) | steps) - set(re.findall(r"\w+", code)) == set()


def test_the_diagrams_fit_in_90_columns():
    assert [line for line in DIAGRAMS.splitlines() if len(line) > 90] == []
