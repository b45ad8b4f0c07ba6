"""Run stubtest on the native module, so that `_core.pyi` cannot drift from it."""

import re
import sys
from pathlib import Path

from mypy import stubtest

from tensorwire import _core

# stubtest cannot inspect nanobind's functions, so Python ones with their signatures stand in.
for function in [*vars(_core).values()]:
    for signature, _, defaults in getattr(function, "__nb_signature__", ()):
        source = re.sub(r"\\(\d+)", r"_defaults[\1]", signature)
        # It lets one letter match any name of a positional-only parameter.
        source = re.sub(r"\barg(\d*)\b", lambda found: "abcdefgh"[int(found[1] or 0)], source)
        exec(f"from __future__ import annotations\n{source}: ...", scope := {"_defaults": defaults})
        setattr(_core, function.__name__, scope[function.__name__])

allowlist = Path(__file__).with_name("stub_allowlist.txt")
options = ["--mypy-config-file=pyproject.toml", f"--allowlist={allowlist}", _core.__name__]
sys.exit(stubtest.test_stubs(stubtest.parse_options(options)))
