"""Making the gloo groups of every Python below a command ours, by way of its environment."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import tensorwire

_STARTUP_FOLDER = os.path.join(tensorwire.__path__[0], "torch", "_startup")
_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"


def variables() -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH")
    others = inherited.split(os.pathsep) if inherited else []
    paths = [_STARTUP_FOLDER, *(path for path in others if path != _STARTUP_FOLDER)]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def reaching_other_hosts(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command and variables with which its ranks on other hosts get the replacement too.

    Open MPI alone passes on only the variables that it is told to. Its remote ranks would stay on
    gloo, and wait for the local ones until their timeout.
    """
    if not _is_open_mpi(command[0]) or "mca_base_env_list" in command:
        return list(command), variables()
    if listed := os.environ.get(_OPEN_MPI_LIST):  # It refuses -x beside such a list.
        delimiter = os.environ.get(f"{_OPEN_MPI_LIST}_delimiter", ";")
        return list(command), variables() | {_OPEN_MPI_LIST: f"{listed}{delimiter}PYTHONPATH"}
    words = [command[0], "-x", "PYTHONPATH"]
    for word in command[1:]:
        words += [word, "-x", "PYTHONPATH"] if word == ":" else [word]  # A colon starts a program.
    return words, variables()


def _is_open_mpi(program: str) -> bool:
    path = Path(shutil.which(program) or program).resolve()
    if path.name in ("mpirun", "mpiexec"):  # Version 5. Other MPIs use these names too.
        return path.with_name("ompi_info").exists()
    return path.name in ("orterun", "prterun")
