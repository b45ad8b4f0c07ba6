"""Measure tensorwire beside its peers, print a Markdown table and write every sample as JSON."""

import argparse
import fnmatch
import itertools
import json
import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from benchmarks.suite import contenders, system, table
from benchmarks.suite.cases import BY_DEFAULT, CASES, ON_REQUEST, Case
from benchmarks.suite.jobs import JobError, Jobs
from benchmarks.suite.measure import Effort, Row, measure
from tensorwire._base.settings import byte_count


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, not {text}")
    return int(text)


def size(text: str) -> int:
    if byte_count(text) < 4 or byte_count(text) % 4:
        raise argparse.ArgumentTypeError(f"arrays are float32, so {text} must be a multiple of 4")
    return byte_count(text)


def listing(title: str, cases: dict[str, Case]) -> str:
    return "\n".join([title, *(f"  {name:24}{case.summary}" for name, case in cases.items())])


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.suite",
        description=__doc__,
        epilog=f"{listing('default cases:', BY_DEFAULT)}\n\n{listing('other cases:', ON_REQUEST)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", default=[*BY_DEFAULT], help="names, or patterns such as 'bulk*'")
    add("--sizes", nargs="+", type=size, help="instead of each case's own, such as 300000 5MiB")
    add("--buffers", type=positive, default=1, help="arrays to rotate over (default: 1)")
    add("--rounds", type=positive, help="turns for each library (default: 7 in most cases)")
    add("--turn-ms", type=positive, default=30, help="the timed part of a turn (default: 30)")
    add("--folder", type=Path, default=Path("build/bench"), help="for the MPIs and results.json")
    add("--plot", type=Path, metavar="PNG", help="draw the case `sweep` here")
    add("--skip-missing", action="store_true", help="a case that lacks what it needs is no failure")
    arguments = parser.parse_args()
    matches = {pattern: fnmatch.filter(CASES, pattern) for pattern in arguments.cases}
    for pattern in (pattern for pattern, names in matches.items() if not names):
        parser.error(f"no case matches {pattern!r}; --help lists them")
    arguments.cases = [name for name in CASES if any(name in found for found in matches.values())]
    if arguments.plot and "sweep" not in arguments.cases:
        parser.error("--plot needs the case `sweep`")
    arguments.folder = arguments.folder.resolve()
    return arguments


def measure_all(
    arguments: argparse.Namespace, effort: Effort, failed: list[str]
) -> Generator[Row, None, None]:
    """A case that fails is added to `failed`, and the rest still run."""
    with closing(Jobs(arguments.folder)) as jobs:
        for name in arguments.cases:
            case = CASES[name]
            if missing := case.needs():
                print(f"{name} is skipped: it needs {missing}.", file=sys.stderr)
                if not arguments.skip_missing:
                    failed.append(name)
                continue
            try:
                for form, nbytes in itertools.product(case.forms, arguments.sizes or case.sizes):
                    yield measure(name, case, form, nbytes, effort, jobs)
            except JobError as error:
                print(f"{name}: {error}", file=sys.stderr)
                failed.append(name)
                jobs.close()


def main() -> int:
    arguments = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    effort = Effort(arguments.rounds, arguments.buffers, arguments.turn_ms / 1000)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        for wheel in filter(None, (rival.contender.wheel for rival in CASES[name].rivals)):
            contenders.install(wheel, arguments.folder)
    began, machine = time.monotonic(), system.machine()
    rows: list[Row] = []
    failed: list[str] = []
    report = {"machine": machine, "versions": contenders.versions(arguments.folder)}
    report["effort"] = asdict(effort)
    results = arguments.folder / "results.json"
    print(table.HEADER)
    with closing(measure_all(arguments, effort, failed)) as measured:
        for row in measured:
            print(table.row_text(row, CASES[row.case]), flush=True)
            rows.append(row)
            results.write_text(json.dumps(report | {"rows": [*map(asdict, rows)]}, indent=1))
    if arguments.plot and "sweep" not in failed:
        from benchmarks.suite import plot

        plot.draw([row for row in rows if row.case == "sweep"], machine, arguments.plot)
    verdicts = [row.met for row in rows if row.met is not None]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met, in {time.monotonic() - began:.0f} s.")
    if failed:
        print(f"Could not measure: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
