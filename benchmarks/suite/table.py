"""Rows as Markdown."""

import statistics

from benchmarks.suite.cases import Case
from benchmarks.suite.measure import Row

HEADER = (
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
    if unit == "bytes":
        return f"{figure / (1 << 20):.1f} MiB"
    for name, scale in (("µs", 1e-6), ("ms", 1e-3)):
        if figure < 999.5 * scale:
            return f"{figure / scale:.3g} {name}"
    return f"{figure:.3g} s"


def _samples_text(samples: list[float], size: int, case: Case) -> str:
    median = statistics.median(samples)
    text = _figure_text(median, case.unit)
    if case.aside == "rate":
        return f"{text} ({size / median / 1e9:.3g} GB/s)"
    if case.aside == "worst":
        return f"{text} (worst {_figure_text(max(samples), case.unit)})"
    return text


def row_text(row: Row, case: Case) -> str:
    (_, ours), *others = ((k, _samples_text(v, row.size, case)) for k, v in row.samples.items())
    target = ""
    if row.met is not None:
        target = f"{case.ratio:.3g}" if case.limit is None else _figure_text(case.limit, case.unit)
    cells = [
        f"`{row.case}` {row.form}".rstrip(),
        f"{row.size:,}" if case.counts else size_text(row.size) if row.size else "",
        ours,
        ", ".join(f"{label} {text}" for label, text in others),
        "" if row.ratio is None else f"{row.ratio:#.{3 if row.ratio >= 1 else 2}g}",
        target,
        {True: "yes", False: "**no**", None: ""}[row.met],
    ]
    return f"| {' | '.join(cells)} |"
