"""Elastic jobs: what `regroup` costs when nothing has changed, after a death, and in a crowd."""

from benchmarks.suite.cases.case import Case, each, entry, variant
from benchmarks.suite.contenders import ALONE, ELASTIC, ELASTIC_OVER_TCP

_PATHS = {"": (ELASTIC, "over shared memory"), "-tcp": (ELASTIC_OVER_TCP, "over TCP")}

CASES: dict[str, Case] = {
    **{
        f"regroup-idle{suffix}": Case(
            f"A regroup that changes nothing {where}, against a barrier",
            (0,),
            **variant(entry(contender, "elastic.idle", call="regroup"), "barrier", call="barrier"),
            ratio=2.0,
            sized=False,
            ranks=(2, 4, 8),
            any_ranks=True,
        )
        for suffix, (contender, where) in _PATHS.items()
    },
    "regroup-killed": Case(
        "From the SIGKILL of one of 8 ranks until the rest have regrouped and all-reduced",
        (8,),
        entry(ALONE, "elastic.recovery"),
        limit=0.1,
        forms=each("victim", "rank 0", "a middle rank", "the last rank"),
        aside="worst",
        counts=True,
        sized=False,
        ranks=(1,),
        rounds=20,
    ),
    **{
        f"crowd-{name}": Case(
            summary, (256,), ours, counts=True, ranks=(1,), rounds=3, warm_up=False
        )
        for name, summary, ours in [
            (
                "join",
                "A job of one grows to this many ranks, by newcomers that all ask at once",
                entry(ALONE, "elastic.growth"),
            ),
            (
                "regroup",
                "A regroup that changes nothing, among this many ranks",
                entry(ALONE, "elastic.idle_in_crowd"),
            ),
            (
                "killed",
                "As `regroup-killed`, for rank 0 of this many",
                entry(ALONE, "elastic.recovery", victim="rank 0"),
            ),
        ]
    },
}
