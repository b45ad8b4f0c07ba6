"""Fail if a JUnit report in the given folder has a test that skipped."""

import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def forbidden_skips(report: Path) -> Iterator[str]:
    for case in ElementTree.parse(report).iter("testcase"):
        for skip in case.iter("skipped"):
            # The text holds the reason of a module that skipped as a whole.
            reason = skip.get("message", "")
            if reason == "collection skipped":
                reason = (skip.text or "").rpartition("Skipped: ")[2]
            if skip.get("type") != "pytest.xfail":
                yield f"{case.get('classname')}::{case.get('name')} skipped: {reason}"


reports = sorted(Path(sys.argv[1]).glob("*.xml"))
if not reports:
    sys.exit(f"there are no test reports in {sys.argv[1]}")
sys.exit("\n".join(skip for report in reports for skip in forbidden_skips(report)) or 0)
