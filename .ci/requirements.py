"""Print the requirements of the named extra, or with no argument those of the build.

Installing these lists, not `.[extra]`, saves pip from building the package once for each extra.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())
if len(sys.argv) > 1:
    print(*project["project"]["optional-dependencies"][sys.argv[1]], sep="\n")
else:
    print(*project["build-system"]["requires"], sep="\n")
