"""Lets a case's entries take turns, and turns their figures into rows."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.suite.cases.case import Case, Entry
from benchmarks.suite.jobs import Answer, Jobs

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
    best_rival: str | None = None
    ratio: float | None = None
    met: bool | None = None
    target: float | None = None  # for the ratio
    limit: float | None = None  # for our figure by itself
    unit: str = "seconds"
    form: str = ""
    ranks: int = 2

    def medians(self) -> dict[str, float]:
        return {label: statistics.median(figures) for label, figures in self.samples.items()}


def _turns(
    case: Case, entry: Entry, ranks: int, size: int, effort: Effort, jobs: Jobs
) -> Iterator[Answer]:
    """One entry's answers at one size. Each trial repeats its step for about `turn_seconds`."""
    repeats = 1

    def take() -> Answer:
        nonlocal repeats
        if case.fresh:
            jobs.close()
        (job,) = jobs.start([entry.contender], ranks)
        answer = job.run(entry.workload, entry.options, size, effort.buffers, repeats)
        if answer.step_seconds:
            repeats = max(1, min(round(effort.turn_seconds / answer.step_seconds), _MOST_REPEATS))
        return answer

    # One cold step overstates a short one's time, so the number of repeats is found twice.
    first = take()
    if repeats > 4 and not case.once:
        repeats //= 4
        take()
    yield first
    while True:
        yield take()


def measure(
    name: str, case: Case, form: dict[str, Any], ranks: int, size: int, effort: Effort, jobs: Jobs
) -> list[Row]:
    if not case.fresh:
        jobs.start([entry.contender for entry in case.entries], ranks)
    entries = (replace(entry, options=form | entry.options) for entry in case.entries)
    turns = {entry.label: _turns(case, entry, ranks, size, effort, jobs) for entry in entries}
    if case.warm_up and not case.once:
        for turn in turns.values():
            next(turn)
    answers: dict[str, list[Answer]] = {label: [] for label in turns}
    order = list(turns)
    for _ in range(1 if case.once else effort.rounds or case.rounds):
        for label in order:
            answers[label].append(next(turns[label]))
        order.reverse()
    rows = [judge(name, case, size, {k: [a.figure for a in v] for k, v in answers.items()})]
    if case.traffic is not None:
        sent = {k: [a.traffic for a in v] for k, v in answers.items()}
        rows.append(judge(name, _of_traffic(case), size, sent))
    return [replace(row, form=", ".join(map(str, form.values())), ranks=ranks) for row in rows]


def _of_traffic(case: Case) -> Case:
    return replace(case, rivals=(), limit=case.traffic, unit="traffic")


def pool(case: Case, rows: list[Row]) -> Row:
    """One row with the rounds of all these, which measure the same thing."""
    last = rows[-1]
    samples = {key: [one for row in rows for one in row.samples[key]] for key in last.samples}
    if last.unit == "traffic":
        case = _of_traffic(case)
    return replace(judge(last.case, case, last.size, samples), form=last.form, ranks=last.ranks)


def judge(name: str, case: Case, size: int, samples: dict[str, list[float]]) -> Row:
    """Ratios are taken within a round, because the machine's speed drifts between rounds."""
    ours, best, ratio, met, target = samples[case.ours.label], None, None, None, None
    if case.rivals:
        labels = (rival.label for rival in case.rivals)
        best = min(labels, key=lambda label: statistics.median(samples[label]))
        ratio = statistics.median(a / b for a, b in zip(ours, samples[best], strict=True))
    if case.limit is not None:
        met = statistics.median(ours) <= case.limit
    elif ratio is not None and (target := case.ratio_at(size)) is not None:
        met = ratio <= target
    return Row(name, size, samples, best, ratio, met, target, case.limit, case.unit)
