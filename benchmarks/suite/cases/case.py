"""What a case is, and the shorthand in which cases are written."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.suite.contenders import (
    BACKEND,
    GLOO,
    MPIS,
    NO_ATTACH,
    OVER_TCP,
    TENSORWIRE,
    Contender,
)

KIB, MIB = 1 << 10, 1 << 20
_LARGEST_SMALL = 128 * KIB


@dataclass(frozen=True)
class Entry:
    """A contender at a workload, which is named as `module.function` in `workloads`."""

    label: str
    contender: Contender
    workload: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    summary: str
    sizes: tuple[int, ...]
    ours: Entry
    rivals: tuple[Entry, ...] = ()
    # Shown beside the rivals, but not part of the ratio.
    context: tuple[Entry, ...] = ()
    # The most that our figure may be: over the best rival's, or by itself.
    ratio: float | None = None
    limit: float | None = None
    small_ratio: float | None = None  # instead of `ratio`, up to 128 KiB
    judged_from: int = 0
    # The most that the busiest host may send, over the least possible. It gets a row of its own.
    traffic: float | None = None
    # Options for the entries that do not set them. Each form has its own rows.
    forms: tuple[dict[str, Any], ...] = ({},)
    unit: str = "seconds"
    aside: str = ""  # shown after each median: its "rate", or the "worst" sample
    counts: bool = False  # whether the sizes are numbers of messages, not bytes
    sized: bool = True  # whether `--sizes` applies
    ranks: tuple[int, ...] = (2,)
    any_ranks: bool = False  # whether `--ranks` applies
    rounds: int = 7
    warm_up: bool = True  # whether a turn that does not count comes first
    once: bool = False  # a single trial, with no warm-up
    fresh: bool = False  # each trial in new processes, where none has left memory to reuse
    needs: Callable[[], str | None] = field(default=lambda: None)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return (self.ours, *self.rivals, *self.context)

    def ratio_at(self, size: int) -> float | None:
        if size < self.judged_from:
            return None
        return self.small_ratio if self.small_ratio and size <= _LARGEST_SMALL else self.ratio


def entry(contender: Contender, workload: str, label: str = "", **options: Any) -> Entry:
    return Entry(label or contender.name, contender, workload, options)


def race(
    workload: str, ours: Contender = TENSORWIRE, peers: Iterable[Contender] = MPIS, **options: Any
) -> dict[str, Any]:
    """Every contender does the same."""
    rivals = tuple(entry(peer, workload, **options) for peer in peers)
    return {"ours": entry(ours, workload, **options), "rivals": rivals}


def variant(ours: Entry, label: str, **changed: Any) -> dict[str, Any]:
    """We are compared with ourselves, doing it another way."""
    return {"ours": ours, "rivals": (replace(ours, label=label, options=ours.options | changed),)}


def against_gloo(workload: str, **options: Any) -> dict[str, Any]:
    return race(workload, BACKEND, [GLOO], **options)


def each(option: str, *values: Any) -> tuple[dict[str, Any], ...]:
    return tuple({option: value} for value in values)


PING_PONG = "transfers.ping_pong"
SMALL = (8, KIB)
SOME_BULK = (64 * KIB, MIB, 16 * MIB)
PATHS = {"": TENSORWIRE, "-no-attach": NO_ATTACH, "-tcp": OVER_TCP}
