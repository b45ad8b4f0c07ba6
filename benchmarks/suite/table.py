"""Rows as Markdown."""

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


def row_text(row: Row, case: Case) -> str:
    (_, ours), *others = row.medians().items()
    target = ""
    if row.met is not None:
        target = f"{case.ratio:g}" if case.limit is None else _figure_text(case.limit, case.unit)
    cells = [
        f"`{row.case}`",
        f"{row.size:,}" if case.counts else size_text(row.size) if row.size else "",
        _figure_text(ours, case.unit),
        ", ".join(f"{label} {_figure_text(figure, case.unit)}" for label, figure in others),
        "" if row.ratio is None else f"{row.ratio:#.{3 if row.ratio >= 1 else 2}g}",
        target,
        {True: "yes", False: "**no**", None: ""}[row.met],
    ]
    return f"| {' | '.join(cells)} |"
