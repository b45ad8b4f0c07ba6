"""A run's samples as JSON, and several runs as one."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.suite.cases import CASES, SET_OF, SETS
from benchmarks.suite.measure import Row, pool
from benchmarks.suite.table import machine_text


class ResultsError(Exception):
    pass


@dataclass
class Results:
    machine: dict[str, Any]
    versions: dict[str, str]
    effort: dict[str, Any]
    rows: list[Row]

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1))


def order(name: str, ranks: int) -> tuple[int, int, int]:
    """Within a set, cases go by their number of ranks, because a new number needs new jobs."""
    by_ranks = ranks if CASES[name].any_ranks else 2
    return list(SETS).index(SET_OF[name]), by_ranks, list(CASES).index(name)


def _read(path: Path) -> Results:
    try:
        saved = json.loads(path.read_text())
        results = Results(**saved | {"rows": [Row(**row) for row in saved["rows"]]})
        machine_text(results.machine)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ResultsError(f"cannot read results from {path}: {error!r}") from None
    return results


def load(paths: list[Path], names: list[str]) -> Results:
    """The rows of these cases. One that several files have gets all their rounds."""
    runs = [_read(path) for path in paths]
    if len(machines := {machine_text(run.machine) for run in runs}) > 1:
        raise ResultsError(f"the results are from different machines: {sorted(machines)}")
    alike: defaultdict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in (row for run in runs for row in run.rows if row.case in names):
        alike[row.case, row.form, row.ranks, row.size, row.unit, *row.samples].append(row)
    rows = [pool(CASES[same[0].case], same) for same in alike.values()]
    rows.sort(key=lambda row: order(row.case, row.ranks))
    versions = {name: version for run in runs for name, version in run.versions.items()}
    return Results(runs[-1].machine, versions, runs[-1].effort, rows)
