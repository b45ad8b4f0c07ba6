"""`tensorwire bench`: latency, bandwidth and message rate between two ranks."""

import dataclasses
import json
import socket
import sys
from typing import Annotated, Any, NoReturn

import typer

from tensorwire._base import importing, settings
from tensorwire._base.errors import Error
from tensorwire._bootstrap import launchers
from tensorwire._comm.communicator import Communicator
from tensorwire._comm.job import init
from tensorwire._tools.bench import Link, Result, memory_needed

_SIZES = "8,64,512,4KiB,32KiB,256KiB,2MiB,16MiB,64MiB"
_LONGEST_SECONDS = 600


def bench(
    sizes: Annotated[
        str, typer.Option(metavar="LIST", help="Message sizes, with commas.")
    ] = _SIZES,
    seconds: Annotated[float, typer.Option(help="Roughly how long each measurement lasts.")] = 0.25,
    transport: Annotated[
        str, typer.Option(metavar="auto|tcp", help="tcp forces TCP even on one host.")
    ] = "auto",
    torch: Annotated[bool, typer.Option("--torch", help="Send tensors, not NumPy arrays.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure latency, bandwidth and message rate, and verify the data.

    Alone, it starts two ranks on this host.
    Under a launcher, it measures from the first rank to the last.
    """
    plan = {"sizes": _sizes(sizes), "seconds": seconds, "torch": torch}
    if not 0 < seconds <= _LONGEST_SECONDS:
        problem = f"expected above 0 and up to {_LONGEST_SECONDS}"
        raise typer.BadParameter(problem, param_hint="--seconds")
    if transport.strip().lower() not in ("auto", "tcp"):
        raise typer.BadParameter("expected auto or tcp", param_hint="--transport")
    try:
        settings.check_all()
        if launchers.identify(None, None)[1] == 1:
            options = [f"--sizes={sizes}", f"--seconds={seconds}", f"--transport={transport}"]
            _start_two_ranks([*options, *["--torch"] * torch, *["--json"] * as_json])
        with init(transport="tcp" if "tcp" in transport.lower() else "auto") as comm:
            report = _measure(comm, comm.broadcast(plan))
    except (Error, ValueError, ModuleNotFoundError) as error:
        raise SystemExit(f"tensorwire bench: {error}") from None
    if report is not None:
        print(json.dumps(report, indent=2)) if as_json else _print_table(report)


def _sizes(text: str) -> list[int]:
    import psutil

    sizes = []
    for part in text.split(","):
        try:
            sizes.append(settings.byte_count(part))
        except ValueError as error:
            raise typer.BadParameter(f"{part!r}: {error}", param_hint="--sizes") from None
    needed = 2 * max(map(memory_needed, sizes))
    if needed > (available := psutil.virtual_memory().available):
        needs, has = map(settings.size_text, (needed, available))
        problem = f"two ranks would need {needs} of memory, and {has} is available"
        raise typer.BadParameter(problem, param_hint="--sizes")
    return sizes


def _start_two_ranks(options: list[str]) -> NoReturn:
    from tensorwire._tools.launch.running import run_job

    command = [sys.executable, "-P", "-m", "tensorwire", "bench", *options]
    raise typer.Exit(run_job(command, 2, environment={}, label=False, keep_going=False, grace=1))


def _measure(comm: Communicator, plan: dict[str, Any]) -> dict[str, Any] | None:
    """Rank 0 returns the report."""
    ends = [0, comm.size - 1]
    hosts = comm.all_gather(socket.gethostname())
    results = []
    if comm.rank in ends:
        with comm.group(ends) as pair:
            torch = importing.require("torch", "torch", "--torch") if plan["torch"] else None
            link = Link(pair, plan["seconds"], torch.from_numpy if torch else lambda array: array)
            results = _sweep(link, plan["sizes"], shows_progress=comm.rank == 0)
    comm.barrier(timeout=None)
    if comm.rank != 0:
        return None
    return {
        "ranks": ends,
        "hosts": [hosts[rank] for rank in ends],
        "transport": comm.transport(ends[1]),
        "arrays": "torch" if plan["torch"] else "numpy",
        "verified": True,  # Wrong bytes raise.
        "results": [dataclasses.asdict(result) for result in results],
    }


def _sweep(link: Link, sizes: list[int], shows_progress: bool) -> list[Result]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (shows_progress and console.is_terminal)
    results = []
    # Redrawn only between measurements: a thread that drew it would disturb them.
    with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as progress:
        task = progress.add_task("", total=len(sizes))
        for done, size in enumerate(sizes):
            description = f"Measuring {settings.size_text(size):>8}"
            progress.update(task, completed=done, description=description, refresh=True)
            results.append(link.measure(size))
    return results


def _print_table(report: dict[str, Any]) -> None:
    ends = zip(report["ranks"], report["hosts"], strict=True)
    title = " to ".join(f"rank {rank} on {host}" for rank, host in ends)
    print(f"From {title}, by {report['transport']}, with {report['arrays']}")
    print(f"{'size':>9}{'latency (us)':>15}{'bandwidth (GB/s)':>19}{'messages/s':>13}")
    for row in report["results"]:
        print(
            f"{settings.size_text(row['nbytes']):>9}{row['latency_us']:>15,.2f}"
            f"{row['bandwidth_gb_per_s']:>19.3f}{row['messages_per_s']:>13,.0f}"
        )
    print("The data was verified.")
