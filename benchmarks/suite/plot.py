"""One picture, with a band of panels for each of messages, collectives and hosts."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.suite.cases.drawn import COLLECTIVES, HOSTS, MESSAGES
from benchmarks.suite.measure import Row
from benchmarks.suite.on_hosts import RATE
from benchmarks.suite.results import Results, ResultsError
from benchmarks.suite.table import machine_text, size_text

_LIBRARIES: dict[str, dict[str, Any]] = {
    "tensorwire": {"color": "#D55E00", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "Open MPI": {"color": "#0072B2", "marker": "s"},
    "MPICH": {"color": "#009E73", "marker": "^"},
    "Intel MPI": {"color": "#56B4E9", "marker": "D"},
    "gloo": {"color": "#CC79A7", "marker": "v", "label": "gloo (torch tensors)"},
    "memcpy": {"color": "#444444", "linestyle": "--", "label": "memcpy on one core"},
}
# Unlike the libraries' colours, because all these lines are tensorwire's.
_COLOURS = ("#332288", "#E69F00", "#882255", "#44AA99", "#999933", "#000000")
_MARKERS = "os^Dv*"
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,g}")


def _size_axis(axes: Any, ticks: list[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [size_text(size) for size in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _sweep(latency: Any, bandwidth: Any, rows: list[Row]) -> None:
    sizes = [row.size for row in rows]
    for label in rows[0].samples:
        seconds = [row.medians()[label] for row in rows]
        style = {"label": label, "markersize": 4, "linewidth": 1.4} | _LIBRARIES[label]
        latency.plot(sizes, [time * 1e6 for time in seconds], **style)
        bandwidth.plot(sizes, [n / t / 1e9 for n, t in zip(sizes, seconds, strict=True)], **style)
    latency.set(title="Ping-pong latency (lower is better)", ylabel="One way, µs", yscale="log")
    latency.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    latency.legend(frameon=False, fontsize="small")
    bandwidth.set(title="Ping-pong bandwidth (higher is better)", ylabel="GB/s", ylim=(0, None))
    ticks = [size for size in (16 << shift for shift in range(0, 25, 6)) if size <= sizes[-1]]
    for axes in (latency, bandwidth):
        _size_axis(axes, ticks)


def _fit_ratios(axes: Any, rows: list[Row]) -> None:
    ratios = [1, *(row.ratio or 1 for row in rows)]
    axes.set_ylim(min(ratios) / 1.3, max(ratios) * 1.3)


def _ratios(axes: Any, rows: list[Row], names: tuple[str, ...]) -> None:
    """A case without a size is drawn at the left edge."""
    sizes = sorted({row.size for row in rows if row.size})
    for name, colour, marker in zip(names, _COLOURS, _MARKERS, strict=False):
        if own := [row for row in rows if row.case == name]:
            places = [row.size or min(sizes, default=3) / 3 for row in own]
            style = {"color": colour, "marker": marker, "linestyle": "-" if own[0].size else ""}
            axes.plot(places, [row.ratio for row in own], label=name, **style)
    axes.axhline(1, color="#444444", linewidth=1)
    axes.set(ylabel="Our time over the best MPI's", yscale="log")
    _fit_ratios(axes, rows)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.yaxis.set_minor_locator(NullLocator())
    ticks = sizes[:1]
    for size in sizes:
        if size >= 8 * ticks[-1]:  # Closer labels would overlap.
            ticks.append(size)
    _size_axis(axes, ticks)


def _messages(band: Any, rows: list[Row]) -> None:
    band.suptitle("Messages between two processes on one host", fontweight="bold")
    sweep = [row for row in rows if row.case == "sweep"]
    others = [row for row in rows if row.case != "sweep"]
    panels = band.subplots(1, 2 * bool(sweep) + bool(others), squeeze=False)[0]
    if sweep:
        _sweep(panels[0], panels[1], sweep)
    if others:
        _ratios(panels[-1], others, MESSAGES)
        panels[-1].set_title("With the data in use (lower is better)")
        low, high = panels[-1].get_ylim()
        panels[-1].set_ylim(low, high * (high / low) ** 0.15)  # Room for the legend.
        panels[-1].legend(frameon=False, fontsize="small", ncols=2, loc="upper center")


def _collectives(band: Any, rows: list[Row]) -> None:
    band.suptitle("Collectives on one host (lower is better)", fontweight="bold")
    counts = sorted({row.ranks for row in rows})
    lines = {}
    panels = band.subplots(1, len(counts), squeeze=False, sharey=True)[0]
    for axes, ranks in zip(panels, counts, strict=True):
        _ratios(axes, [row for row in rows if row.ranks == ranks], COLLECTIVES)
        axes.set_title(f"{ranks} ranks")
        axes.tick_params(axis="x", labelsize="small")
        axes.label_outer()
        _fit_ratios(axes, rows)
        lines |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    band.legend(lines.values(), lines, loc="outside right center", frameon=False)


def _bars(axes: Any, rows: list[Row], scale: float, title: str) -> None:
    """Each placement is a cluster, with a pair of bars for each call."""
    names = [name for name in HOSTS if any(row.case == name for row in rows)]
    calls = list(dict.fromkeys(row.form for row in rows))
    places = [names.index(row.case) * (len(calls) + 0.7) + calls.index(row.form) for row in rows]
    for label, shift in (("tensorwire", -0.2), ("gloo", 0.2)):
        heights = [row.medians()[label] * scale for row in rows]
        colour = _LIBRARIES[label]["color"]
        axes.bar([place + shift for place in places], heights, 0.4, color=colour, label=label)
    labels = [row.form.replace("_", "-") for row in rows]
    axes.set_xticks(places, labels, rotation=50, ha="right", rotation_mode="anchor", size="small")
    above = axes.secondary_xaxis("top")
    middles = [index * (len(calls) + 0.7) + (len(calls) - 1) / 2 for index in range(len(names))]
    above.set_xticks(middles, [name.removeprefix("hosts-").replace("-", " ") for name in names])
    above.tick_params(length=0)
    above.spines["top"].set_visible(False)
    axes.set_ylabel(title)


def _hosts(band: Any, rows: list[Row]) -> None:
    rows = [row for row in rows if row.size == rows[-1].size]
    band.suptitle(
        f"The torch backend between hosts (hosts x ranks each): {size_text(rows[0].size)} over "
        f"{RATE.replace('gbit', ' Gbit/s')} simulated links (lower is better)",
        fontweight="bold",
    )
    time, traffic = band.subplots(1, 2)
    _bars(time, [row for row in rows if row.unit == "seconds"], 1e3, "Time, ms")
    sent = [row for row in rows if row.unit == "traffic"]
    _bars(traffic, sent, 1, "Busiest host's bytes\nover the least possible")
    traffic.axhline(1, color="#444444", linewidth=1)
    time.legend(frameon=False)


def draw(run: Results, path: Path) -> None:
    """A band for which there are no rows is left out."""
    rows = sorted(run.rows, key=lambda row: row.size)
    kinds = {_messages: ("sweep", *MESSAGES), _collectives: COLLECTIVES, _hosts: HOSTS}
    bands = {
        paint: own
        for paint, names in kinds.items()
        if (own := [row for row in rows if row.case in names])
    }
    if not bands:
        raise ResultsError("none of the results is of a case that the plot shows")
    figure = Figure(figsize=(12, 3.8 * len(bands) + 0.4), layout="constrained")
    places = figure.subfigures(len(bands), 1, squeeze=False, hspace=0.04)[:, 0]
    for place, (paint, own) in zip(places, bands.items(), strict=True):
        paint(place, own)
        for axes in place.axes:
            axes.grid(axis="y", alpha=0.25)
            axes.set_axisbelow(True)
            axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Called from Python on {machine_text(run.machine)}", fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
