"""Fail if a native file includes from a higher layer, or Python from outside the binding."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. A file may include from its own part, and from any part of an earlier row.
# It belongs to the part with the longest name that it starts with.
LAYERS = [
    ["os/"],
    ["data/"],
    ["link/"],
    ["link/shm/", "link/tcp/"],
    ["protocol/"],
    ["protocol/matching/"],
    ["protocol/transfer/"],
    ["protocol/collective/", "protocol/publishing/"],
    ["protocol/protocol"],
    ["engine/"],
    ["binding/"],
]
HEIGHTS = {part: height for height, row in enumerate(LAYERS) for part in row}
PYTHON_HEADERS = ("Python.h", "nanobind", "numpy")


def part_of(name: str) -> str | None:
    return max((part for part in HEIGHTS if name.startswith(part)), key=len, default=None)


def may_include(part: str, header: str) -> bool:
    other = part_of(header)
    if other is None or ".." in header:
        return False
    if part.startswith("protocol/") and other in ("link/shm/", "link/tcp/"):
        return False  # The protocol knows only `Link`, so that a simulation can drive it.
    return other == part or HEIGHTS[other] < HEIGHTS[part]


def breaches(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*.[ch]pp")):
        part = part_of(path.relative_to(root).as_posix())
        if part is None:
            yield f"{path} is in no layer"
            continue
        for opener, header in re.findall(
            r'^\s*#\s*include\s*([<"])(.+?)[>"]', path.read_text(), re.M
        ):
            if opener == '"' or part_of(header):
                if not may_include(part, header):
                    yield f"{path} includes {header}, against the layers in {Path(__file__).name}"
            elif header.split("/")[0] in PYTHON_HEADERS and part != "binding/":
                yield f"{path} includes {header}; only binding/ may know of Python"


sys.exit("\n".join(breaches(Path(sys.argv[1]))) or 0)
