"""Finding the ranks that hold up a job: others wait for them, and they themselves wait little.

In a collective a rank often waits for one that only passes on the slow rank's part. That one waits
just as long itself, so the waits are followed to the rank at which they end.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorwire._comm.observe.report import Report

# A smaller difference between two ranks' waits is taken for noise.
_LEAST_SHARE_OF_AGE = 0.1
_LEAST_SECONDS = 0.1


@dataclass(frozen=True)
class Slow:
    """Unless it is `certain`, the rank gave no report, and may be waiting for another."""

    job: str
    rank: int
    holds_up: list[int]
    certain: bool


def slow_ranks(reports: Sequence[Report]) -> list[Slow]:
    ranks = [one for one in reports if not one["is_server"]]  # Its clients owe it nothing.
    by_job = itertools.groupby(sorted(ranks, key=lambda one: one["job"]), lambda one: one["job"])
    return [slow for job, ones in by_job for slow in _of_job(job, [*ones], reports)]


def _waited(rank: Report, everyone: Sequence[Report]) -> float:
    """With what its process has surely waited meanwhile in its other communicators."""
    return rank["stats"]["seconds_waited"] + sum(  # type: ignore[no-any-return]
        max(0, one["stats"]["seconds_waited"] - max(0, one["age_seconds"] - rank["age_seconds"]))
        for one in everyone
        if one["process"] == rank["process"] and one["job"] != rank["job"]
    )


def _of_job(job: str, reports: Sequence[Report], everyone: Sequence[Report]) -> list[Slow]:
    margin = max(_LEAST_SECONDS, _LEAST_SHARE_OF_AGE * max(one["age_seconds"] for one in reports))
    total = {one["rank"]: _waited(one, everyone) for one in reports}
    waiters: dict[int, dict[int, float]] = {}
    for report in reports:
        for rank, peer in enumerate(report["stats"]["peers"]):
            if peer["seconds_waited"] >= margin / 2 and not peer["lost"]:
                waiters.setdefault(rank, {})[report["rank"]] = peer["seconds_waited"]
    found = []
    for rank in sorted(waiters.keys() & total.keys(), key=total.__getitem__):
        held = [one for one in _behind(rank, waiters) if total[one] >= total[rank] + margin]
        if held:
            found.append(Slow(job, rank, held, certain=True))
    unseen = {rank: waiters[rank] for rank in sorted(waiters.keys() - total.keys())}
    excused = {rank for slow in found for rank in slow.holds_up}
    excused |= {rank for waits in unseen.values() for rank in waits if waits[rank] >= margin}
    if slow := [one for one in found if one.rank not in excused]:
        return slow
    suspect = max(unseen, key=lambda rank: sum(unseen[rank].values()), default=None)
    if suspect is None or max(unseen[suspect].values()) < margin:
        return []
    return [Slow(job, suspect, _behind(suspect, waiters), certain=False)]


def _behind(rank: int, waiters: dict[int, dict[int, float]]) -> list[int]:
    """The ranks that wait for it, directly or through others."""
    found, fresh = {rank}, {rank}
    while fresh := {one for target in fresh for one in waiters.get(target, ())} - found:
        found |= fresh
    return sorted(found - {rank})
