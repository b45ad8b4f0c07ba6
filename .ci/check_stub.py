"""Run stubtest on the native module, so that `_core.pyi` cannot drift from it."""

import re
import sys
from pathlib import Path

from mypy import stubtest

from tensorwire import _core

# stubtest cannot inspect nanobind's functions, so Python ones with their signatures stand in.
for function in [*vars(_core).values()]:
    for signature, *_ in getattr(function, "__nb_signature__", ()):
        source = re.sub(r"\\=?\d+", "...", signature)  # These are the defaults.
        exec(f"from __future__ import annotations\n{source}: ...", vars(_core))
vars(_core).pop("annotations")

allowlist = Path(__file__).with_name("stub_allowlist.txt")
options = ["--mypy-config-file=pyproject.toml", f"--allowlist={allowlist}", _core.__name__]
sys.exit(stubtest.test_stubs(stubtest.parse_options(options)))
