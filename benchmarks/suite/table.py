"""Rows as Markdown."""

import statistics
from typing import Any

from benchmarks.suite.cases import CASES, SET_OF
from benchmarks.suite.measure import Row

_HEADER = (
    "| Case | Size | tensorwire | Compared with | Ratio | Target | Met |\n"
    "|---|--:|--:|---|--:|--:|---|"
)


def size_text(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes:,} B"


def _figure_text(figure: float, unit: str) -> str:
    if unit == "share":
        return f"{figure:.2%}"
    if unit in ("traffic", "copies"):
        return f"{figure:.2f}x"
    if unit == "bytes":
        return f"{figure / (1 << 20):.1f} MiB" if figure >= 1 << 19 else f"{figure / 1024:.0f} KiB"
    for name, scale in (("µs", 1e-6), ("ms", 1e-3)):
        if figure < 999.5 * scale:
            return f"{figure / scale:.3g} {name}"
    return f"{figure:.3g} s"


def _samples_text(samples: list[float], row: Row) -> str:
    median, aside = statistics.median(samples), CASES[row.case].aside
    text = _figure_text(median, row.unit)
    if aside == "rate":
        return f"{text} ({row.size / median / 1e9:.3g} GB/s)"
    if aside == "worst":
        return f"{text} (worst {_figure_text(max(samples), row.unit)})"
    return text


def machine_text(machine: dict[str, Any]) -> str:
    return f"{machine['processor']}, {machine['cores']} cores"


def _row_text(row: Row) -> str:
    case = CASES[row.case]
    (_, ours), *others = ((k, _samples_text(v, row)) for k, v in row.samples.items())
    target = ""
    if row.limit is not None:
        target = _figure_text(row.limit, row.unit)
    elif row.target is not None:
        target = f"{row.target:.3g}"
    details = [
        row.form,
        f"{row.ranks} ranks" if case.any_ranks or len(case.ranks) > 1 else "",
        "bytes sent" if row.unit == "traffic" else "",
    ]
    cells = [
        f"`{row.case}` {', '.join(filter(None, details))}".rstrip(),
        f"{row.size:,}" if case.counts else size_text(row.size) if row.size else "",
        ours,
        ", ".join(f"{label} {text}" for label, text in others),
        "" if row.ratio is None else f"{row.ratio:#.{3 if row.ratio >= 1 else 2}g}",
        target,
        {True: "yes", False: "**no**", None: ""}[row.met],
    ]
    return f"| {' | '.join(cells)} |"


def show(row: Row, previous: Row | None) -> None:
    """Each set of cases has a table of its own."""
    if previous is None or SET_OF[previous.case] != SET_OF[row.case]:
        print(f"\n## {SET_OF[row.case].capitalize()}\n\n{_HEADER}")
    print(_row_text(row), flush=True)
