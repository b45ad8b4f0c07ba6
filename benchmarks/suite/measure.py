"""Lets a case's entries take turns, and turns their figures into a row."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.suite.cases import Case, Entry
from benchmarks.suite.jobs import Jobs

_MOST_REPEATS = 50_000


@dataclass(frozen=True)
class Effort:
    rounds: int | None  # instead of each case's own
    buffers: int
    turn_seconds: float


@dataclass(frozen=True)
class Row:
    case: str
    size: int
    samples: dict[str, list[float]]  # a figure for each round; ours comes first
    best_rival: str | None
    ratio: float | None
    met: bool | None
    form: str = ""

    def medians(self) -> dict[str, float]:
        return {label: statistics.median(figures) for label, figures in self.samples.items()}


def _turns(case: Case, entry: Entry, size: int, effort: Effort, jobs: Jobs) -> Iterator[float]:
    """One entry's figures at one size. Each trial repeats its step for about `turn_seconds`."""
    repeats = 1

    def take() -> float:
        nonlocal repeats
        if case.fresh:
            jobs.close()
        (job,) = jobs.start([entry.contender], case.ranks)
        figure, step_seconds = job.run(entry.workload, entry.options, size, effort.buffers, repeats)
        if step_seconds:
            repeats = max(1, min(round(effort.turn_seconds / step_seconds), _MOST_REPEATS))
        return figure

    # One cold step overstates a short one's time, so the number of repeats is found twice.
    figure = take()
    if repeats > 4 and not case.once:
        repeats //= 4
        take()
    yield figure
    while True:
        yield take()


def measure(
    name: str, case: Case, form: dict[str, Any], size: int, effort: Effort, jobs: Jobs
) -> Row:
    entries = [case.ours, *case.rivals, *case.context]
    if not case.fresh:
        jobs.start([entry.contender for entry in entries], case.ranks)
    turns = {
        entry.label: _turns(case, replace(entry, options=form | entry.options), size, effort, jobs)
        for entry in entries
    }
    samples = {label: [next(turn)] for label, turn in turns.items()}
    if not case.once:  # Those were the warm-up.
        samples, order = {label: [] for label in turns}, list(turns)
        for _ in range(effort.rounds or case.rounds):
            for label in order:
                samples[label].append(next(turns[label]))
            order.reverse()
    return replace(judge(name, case, size, samples), form=", ".join(map(str, form.values())))


def judge(name: str, case: Case, size: int, samples: dict[str, list[float]]) -> Row:
    """Ratios are taken within a round, because the machine's speed drifts between rounds."""
    ours, best, ratio, met = samples[case.ours.label], None, None, None
    if case.rivals:
        labels = (rival.label for rival in case.rivals)
        best = min(labels, key=lambda label: statistics.median(samples[label]))
        ratio = statistics.median(a / b for a, b in zip(ours, samples[best], strict=True))
    if case.limit is not None:
        met = statistics.median(ours) <= case.limit
    elif case.ratio is not None and ratio is not None and size >= case.judged_from:
        met = ratio <= case.ratio
    return Row(name, size, samples, best, ratio, met)
