"""`tensorwire exec`: become another command, such as a launcher, and start no ranks."""

import errno
import os
import shutil
import sys
from typing import Annotated

import typer

PARSING = {
    "allow_interspersed_args": False,
    "token_normalize_func": lambda name: name.replace("_", "-"),
}


def execute(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND [ARGS]...", help="The command, and its own arguments."),
    ],
    replace_gloo: Annotated[
        bool, typer.Option("--replace-gloo", help="Serve torch's gloo groups with tensorwire.")
    ] = False,
) -> None:
    """Run a command that starts its own ranks: torchrun, accelerate, mpirun, or a script.

    It sets no rank variables. The command takes this process's place.
    """
    from tensorwire._tools.launch import processes, replacement

    if not command[0]:
        raise typer.BadParameter("the command is empty")
    if replace_gloo:
        command, variables = replacement.reaching_other_hosts(command)
        os.environ.update(variables)
    try:
        processes.become(command)
    except OSError as error:
        print(f"tensorwire exec: cannot run {command[0]}: {_why(command, error)}", file=sys.stderr)
        raise typer.Exit(127 if error.errno == errno.ENOENT else 126) from None  # As a shell does.


def _why(command: list[str], error: OSError) -> str:
    program = command[0]
    if error.errno == errno.ENOENT and shutil.which(program):
        return "the interpreter that it names is missing"
    if program.endswith(".py") and os.path.isfile(program):
        return "it is not a command; put python before it"
    if error.errno == errno.ENOEXEC:
        return "it is not a program, and has no #! line"
    if error.errno != errno.ENOENT:
        return str(error.strerror)
    if "=" in program.partition(" ")[0]:
        return "there is no such command; to set a variable, put env before it"
    return "there is no such command" + "; give its words without quotes" * (" " in program)
