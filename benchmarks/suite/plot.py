"""Latency and bandwidth against size."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.suite.measure import Row
from benchmarks.suite.table import size_text

_STYLES: dict[str, dict[str, Any]] = {
    "tensorwire": {"color": "#D55E00", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "Open MPI": {"color": "#0072B2", "marker": "s"},
    "MPICH": {"color": "#009E73", "marker": "^"},
    "Intel MPI": {"color": "#56B4E9", "marker": "D"},
    "gloo": {"color": "#CC79A7", "marker": "v", "label": "gloo (torch tensors)"},
    "memcpy": {"color": "#444444", "linestyle": "--", "label": "memcpy on one core"},
}


def draw(rows: list[Row], machine: dict[str, object], path: Path) -> None:
    rows = sorted(rows, key=lambda row: row.size)
    sizes = [row.size for row in rows]
    figure = Figure(figsize=(11, 4.9), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    for label in rows[0].samples:
        seconds = [row.medians()[label] for row in rows]
        style = {"label": label, "markersize": 4, "linewidth": 1.4} | _STYLES[label]
        latency.plot(sizes, [time * 1e6 for time in seconds], **style)
        bandwidth.plot(sizes, [n / t / 1e9 for n, t in zip(sizes, seconds, strict=True)], **style)
    latency.set(title="Latency (lower is better)", ylabel="One way, µs", yscale="log")
    latency.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    bandwidth.set(title="Bandwidth (higher is better)", ylabel="GB/s", ylim=(0, None))
    ticks = [size for size in (8 << shift for shift in range(1, 28, 4)) if size <= sizes[-1]]
    for axes in (latency, bandwidth):
        axes.set(xlabel="Message size", xscale="log")
        axes.set_xticks(ticks, [size_text(size) for size in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    lines, labels = latency.get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.suptitle(
        f"Ping-pong from Python between two processes on one host "
        f"({machine['processor']}, {machine['cores']} cores)"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
