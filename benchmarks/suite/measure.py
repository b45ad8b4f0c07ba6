"""Lets a case's entries take turns, and turns their figures into a row."""

import statistics
from dataclasses import dataclass

from benchmarks.suite.cases import Case, Entry
from benchmarks.suite.jobs import Job, Jobs

_MOST_REPEATS = 50_000


@dataclass(frozen=True)
class Effort:
    rounds: int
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

    def medians(self) -> dict[str, float]:
        return {label: statistics.median(figures) for label, figures in self.samples.items()}


class _Turns:
    """One entry's trials at one size. Each repeats its step for about `turn_seconds`."""

    def __init__(self, entry: Entry, job: Job, size: int, effort: Effort) -> None:
        self._entry, self._job, self._size, self._effort = entry, job, size, effort
        self._repeats = 1

    def take(self) -> float:
        entry, effort = self._entry, self._effort
        figure, step_seconds = self._job.run(
            entry.workload, entry.options, self._size, effort.buffers, self._repeats
        )
        if step_seconds:
            self._repeats = max(1, min(round(effort.turn_seconds / step_seconds), _MOST_REPEATS))
        return figure

    def warm_up(self) -> None:
        """One cold step overstates a short one's time, so the number of repeats is found twice."""
        self.take()
        if self._repeats > 4:
            self._repeats //= 4
            self.take()


def measure(name: str, case: Case, size: int, effort: Effort, jobs: Jobs) -> Row:
    entries = [case.ours, *case.rivals, *case.context]
    if case.fresh:
        jobs.close()
    started = jobs.start([entry.contender for entry in entries], case.ranks)
    turns = {e.label: _Turns(e, job, size, effort) for e, job in zip(entries, started, strict=True)}
    samples: dict[str, list[float]] = {label: [] for label in turns}
    order = list(turns)
    for label in [] if case.once else order:
        turns[label].warm_up()
    for _ in range(1 if case.once else effort.rounds):
        for label in order:
            samples[label].append(turns[label].take())
        order.reverse()
    return judge(name, case, size, samples)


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
