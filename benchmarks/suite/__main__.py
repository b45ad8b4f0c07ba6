"""Measures the chosen cases, or loads saved runs, and reports them."""

import argparse
import itertools
import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict

from benchmarks.suite import arguments, contenders, results, system, table
from benchmarks.suite.cases import CASES
from benchmarks.suite.cases.drawn import DRAWN
from benchmarks.suite.jobs import JobError, Jobs
from benchmarks.suite.measure import Effort, Row, measure
from benchmarks.suite.results import Results, ResultsError


def prepare(options: argparse.Namespace, failed: list[str]) -> list[tuple[str, int]]:
    """Each case that can run, with each of its numbers of ranks. Their rivals get installed."""
    plan = []
    for name in options.cases:
        case = CASES[name]
        if missing := case.needs():
            print(f"{name} is skipped: it needs {missing}.", file=sys.stderr)
            if not options.skip_missing:
                failed.append(name)
            continue
        for contender in (entry.contender for entry in case.entries if entry.contender.wheel):
            contenders.install(contender, options.folder)
        plan += [(name, ranks) for ranks in (case.any_ranks and options.ranks) or case.ranks]
    return sorted(plan, key=lambda step: results.order(*step))


def measure_all(
    plan: list[tuple[str, int]], options: argparse.Namespace, effort: Effort, failed: list[str]
) -> Generator[Row, None, None]:
    """A case that fails is added to `failed`, and the rest still run."""
    with closing(Jobs(options.folder)) as jobs:
        for name, ranks in plan:
            case = CASES[name]
            sizes = options.sizes if case.sized else None
            try:
                for form, size in itertools.product(case.forms, sizes or case.sizes):
                    yield from measure(name, case, form, ranks, size, effort, jobs)
            except JobError as error:
                print(f"{name}: {error}", file=sys.stderr)
                failed.append(name)
                jobs.close()


def introduce(run: Results) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    print(f"{table.machine_text(run.machine)}; Linux {run.machine['kernel']}.")
    print(f"Python {run.machine['python']}, {versions}.")


def run_cases(options: argparse.Namespace, failed: list[str]) -> Results:
    effort = Effort(options.rounds, options.buffers, options.turn_ms / 1000)
    options.folder.mkdir(parents=True, exist_ok=True)
    plan, began = prepare(options, failed), time.monotonic()
    run = Results(system.machine(), contenders.versions(options.folder), asdict(effort), [])
    introduce(run)
    with closing(measure_all(plan, options, effort, failed)) as measured:
        for row in measured:
            table.show(row, run.rows[-1] if run.rows else None)
            run.rows.append(row)
            run.save(options.save or options.folder / "results.json")
    print(f"\nMeasured in {time.monotonic() - began:.0f} s.")
    return run


def load_runs(options: argparse.Namespace) -> Results:
    run = results.load(options.load, options.cases)
    introduce(run)
    for previous, row in itertools.pairwise([None, *run.rows]):
        table.show(row, previous)
    if options.save:
        run.save(options.save)
    return run


def main() -> int:
    options = arguments.read()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed: list[str] = []
    try:
        run = load_runs(options) if options.load else run_cases(options, failed)
        verdicts = [row.met for row in run.rows if row.met is not None]
        print(f"\n{sum(verdicts)} of {len(verdicts)} targets met.")
        if failed:
            print(f"Could not measure: {', '.join(dict.fromkeys(failed))}.")
        if options.plot and not DRAWN.intersection(failed):  # A failure keeps the old picture.
            from benchmarks.suite import plot

            plot.draw(run, options.plot)
    except ResultsError as error:
        print(error, file=sys.stderr)
        return 1
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
