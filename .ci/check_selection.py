"""Fail unless the JUnit reports in the given folder show that every test ran, and ran once.

`make test` sees every test, and its report lists those that it leaves to other targets.
"""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

# The markers of the suites that are run by hand.
MANUAL = {"gpu", "long_partitions", "packaging", "real_pygloo", "soak"}


def cases_in(report: Path) -> list[tuple[str, str]]:
    """The module and the name of each test that ran."""
    cases = ElementTree.parse(report).iter("testcase")
    return [(case.attrib["classname"], case.attrib["name"]) for case in cases]


def left_out_of(report: Path) -> list[str]:
    """The ids of tests, and of whole files, that another report must have."""
    notes = (note.attrib for note in ElementTree.parse(report).iter("property"))
    pairs = ((note["name"].partition("left out: ")[2], note["value"]) for note in notes)
    return [name for marker, name in pairs if marker and marker not in MANUAL]


def as_reported(test_id: str) -> tuple[str, str]:
    path, _, name = test_id.partition("::")
    return path.removesuffix(".py").replace("/", "."), name


folder = Path(sys.argv[1])
runs = Counter(
    (module, name)
    for report in folder.glob("*.xml")
    for module, name in cases_in(report)
    # Besides its own tests, this target repeats others on another build.
    if report.stem != "test-sanitized" or ".sanitized." in module
)
ran = {*runs, *((module, "") for module, _ in runs)}
missed = [name for name in left_out_of(folder / "test.xml") if as_reported(name) not in ran]
problems = [f"{name} ran in no target" for name in missed]
problems += [f"{'::'.join(case)} ran {count} times" for case, count in runs.items() if count > 1]
sys.exit("\n".join(problems) or 0)
