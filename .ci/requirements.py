"""Print the requirements of the named extras, or with none those of the build.

Installing these lists, not `.[extra]`, saves pip from building the package once for each extra.
"""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*")
parser.add_argument("--lowest", action="store_true", help="pin each to the lowest that is allowed")
given = parser.parse_args()
project = tomllib.loads(Path("pyproject.toml").read_text())
lists = [project["project"]["optional-dependencies"][extra] for extra in given.extras]
for requirements in lists or [project["build-system"]["requires"]]:
    for requirement in requirements:
        print(requirement.replace(">=", "==") if given.lowest else requirement)
