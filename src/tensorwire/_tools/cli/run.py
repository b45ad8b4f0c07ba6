"""`tensorwire run`: start a program as the ranks of a job on this host."""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorwire._base import typed
from tensorwire._tools.cli import torchrun

PARSING = {"allow_interspersed_args": False, "token_normalize_func": torchrun.option_name}
"""Whatever follows the program is the program's, even if it looks like one of our options."""

_TORCHRUNS = "As in torchrun"


def run(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="The script, and its own arguments."),
    ],
    ranks: Annotated[
        int,
        typer.Option(
            *("-n", "--ranks", "--nproc-per-node"),
            parser=lambda value: torchrun.rank_count(str(value)),
            metavar="N",
            help="How many ranks to start: a number, cpu, gpu, xpu or auto.",
        ),
    ] = 1,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT is a module, as in python -m.")
    ] = False,
    no_python: Annotated[
        bool, typer.Option("--no-python", help="SCRIPT is an executable; run it as it is.")
    ] = False,
    label: Annotated[
        bool, typer.Option("-l", "--label", help="Start each line of output with its rank.")
    ] = False,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="When a rank fails, let the others run on.")
    ] = False,
    restarts: Annotated[
        int,
        typer.Option(
            parser=lambda value: _restart_count(str(value)),
            metavar="N",
            help="When a rank fails, start only it again, up to N times in the whole job.",
        ),
    ] = 0,
    grace: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="Time between asking ranks to end and killing."
        ),
    ] = 5.0,
    master_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="MASTER_PORT for torch. By default, a free port."),
    ] = None,
    replace_gloo: Annotated[
        bool, typer.Option("--replace-gloo", help="Serve torch's gloo groups with tensorwire.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write all ranks' messages as a trace for Perfetto."),
    ] = None,
    master_addr: Annotated[
        str | None,
        typer.Option(
            metavar="HOST", help="MASTER_ADDR: a name of this host.", rich_help_panel=_TORCHRUNS
        ),
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Always so.", rich_help_panel=_TORCHRUNS)
    ] = False,
    nnodes: Annotated[str, typer.Option(help="Only 1.", rich_help_panel=_TORCHRUNS)] = "1",
    node_rank: Annotated[int, typer.Option(help="Only 0.", rich_help_panel=_TORCHRUNS)] = 0,
    max_restarts: Annotated[int, typer.Option(help="Only 0.", rich_help_panel=_TORCHRUNS)] = 0,
) -> None:
    """Start a script as the ranks of a job on this host.

    Exits with the status of the first rank that failed, and leaves no process behind.
    It takes torchrun's spellings for one node, such as --nproc-per-node.
    """
    from tensorwire._tools.cli.tracing import traced
    from tensorwire._tools.launch import replacement
    from tensorwire._tools.launch.running import run_job

    if not grace >= 0:
        raise typer.BadParameter("expected a number of seconds", param_hint="--grace")
    torchrun.check_single_run(nnodes, node_rank, max_restarts)
    environment = torchrun.master_variables(master_addr, master_port)
    if replace_gloo:
        environment |= replacement.variables()
    command = _command(program, module, no_python, label)
    if trace and os.path.realpath(trace) == os.path.realpath(program[0]):
        raise typer.BadParameter("the trace would overwrite the script", param_hint="--trace")
    with contextlib.ExitStack() as stack:
        if trace:
            environment |= stack.enter_context(traced(trace))
        status = run_job(
            command,
            ranks,
            environment=environment,
            label=label,
            keep_going=keep_going,
            grace=grace,
            restarts=restarts,
        )
    raise typer.Exit(status)


def _restart_count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", count := typed.unquoted(text)):
        raise typer.BadParameter(f"expected a whole number, 0 or more, but got {text!r}")
    return int(count)


def _command(program: list[str], module: bool, no_python: bool, label: bool) -> list[str]:
    if module and no_python:
        raise typer.BadParameter("-m and --no-python exclude each other")
    if no_python:
        if not shutil.which(program[0]):
            raise typer.BadParameter(f"there is no executable {program[0]!r}")
        return program
    # On a terminal Python writes each line by itself. Elsewhere it would hold output back.
    python = [sys.executable] if os.isatty(1) and not label else [sys.executable, "-u"]
    if module:
        return [*python, "-m", *program]
    if not os.path.exists(program[0]):
        hint = " (for an executable, add --no-python)" if shutil.which(program[0]) else ""
        raise typer.BadParameter(f"there is no script {program[0]!r}{hint}")
    return [*python, "--", *program]
