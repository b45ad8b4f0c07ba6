"""Feeding a trainer: `tw.merge` of channels with `copy=False`, against torch's `DataLoader`."""

from typing import Any

from benchmarks.suite.cases.case import Case, each, entry
from benchmarks.suite.contenders import TENSORWIRE

_BATCH = (10_000_000,)
_LOADERS = {"DataLoader": "loader", "DataLoader from shared memory": "shared loader"}


def _cpu(summary: str, ratio: float | None, **options: Any) -> Case:
    return Case(
        summary,
        _BATCH,
        entry(TENSORWIRE, "feeding.cpu", feed="merge", **options),
        tuple(
            entry(TENSORWIRE, "feeding.cpu", label, feed=feed, **options)
            for label, feed in _LOADERS.items()
        ),
        ratio=ratio,
        forms=each("whose", "all processes", "trainer"),
        ranks=(4,),
        rounds=5,
        warm_up=False,
    )


CASES: dict[str, Case] = {
    "feed-cpu": _cpu("CPU time to move a batch from one of three producers to a trainer", 1 / 6),
    "feed-cpu-paced": _cpu(
        "The same, while the producers wait for a trainer whose step takes 5 ms", 1 / 6, step=0.005
    ),
    "feed-cpu-used": _cpu(
        "As `feed-cpu`, with the work of writing and reading every element", None, whole=True
    ),
    "feed-slow": Case(
        "The time for a batch from either of two producers, while a third takes 50 ms for each",
        _BATCH,
        entry(TENSORWIRE, "feeding.beside_slow", feed="merge", third="slow"),
        (entry(TENSORWIRE, "feeding.beside_slow", "no third", feed="merge", third="absent"),),
        tuple(
            entry(TENSORWIRE, "feeding.beside_slow", label, feed=feed, third="slow")
            for label, feed in [("DataLoader", "loader"), ("in_order=False", "unordered loader")]
        ),
        ratio=1.25,
        ranks=(4,),
        rounds=5,
        warm_up=False,
    ),
}
