"""The `tensorwire` command. Each subcommand has a module, which imports little until it runs."""

from typing import Annotated

import typer

import tensorwire
from tensorwire._tools.cli import bench, doctor, execute, run, status

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings=run.PARSING)(run.run)
app.command("exec", context_settings=execute.PARSING)(execute.execute)
app.command()(bench.bench)
app.command()(status.status)
app.command()(doctor.doctor)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"tensorwire {tensorwire.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Send and receive tensors between processes and hosts."""


def main() -> None:
    app(prog_name="tensorwire")
