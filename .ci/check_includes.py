"""Fail if a native file includes from a higher layer, or Python from outside the binding."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["os", "data", "link", "protocol", "engine", "binding"]
PYTHON_HEADERS = ("Python.h", "nanobind", "numpy")


def breaches(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*.[ch]pp")):
        layer = path.relative_to(root).parts[0]
        if layer not in LAYERS:
            yield f"{path} is in no layer"
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for opener, header in re.findall(
            r'^\s*#\s*include\s*([<"])(.+?)[>"]', path.read_text(), re.M
        ):
            first = header.split("/")[0]
            if opener == '"' or first in LAYERS:
                if first not in allowed or ".." in header:
                    yield f"{path} includes {header}; it may use only {'/, '.join(allowed)}/"
            elif first in PYTHON_HEADERS and layer != "binding":
                yield f"{path} includes {header}; only binding/ may know of Python"


sys.exit("\n".join(breaches(Path(sys.argv[1]))) or 0)
