"""Which jobs `tensorwire status --job` means."""

import os
from collections.abc import Sequence

import psutil

from tensorwire._comm.observe.survey import Rank


def jobs_matching(wanted: str, ranks: Sequence[Rank]) -> set[str]:
    """Ancestors come last: process 1 is everyone's, and "1" may begin an id."""
    return (
        {rank.job for rank in ranks if wanted in _names(rank)}
        or {rank.job for rank in ranks if rank.job.startswith(wanted.lower())}
        or {rank.job for rank in ranks if wanted.isdecimal() and wanted in _ancestors(rank.pid)}
    )


def _names(rank: Rank) -> set[str]:
    if rank.report is None:
        return {str(rank.pid)}
    program = rank.report["program"]
    script = os.path.basename(program)
    return {str(rank.pid), rank.report["name"], program, script, script.removesuffix(".py")}


def _ancestors(pid: int) -> set[str]:
    try:
        return {str(parent.pid) for parent in psutil.Process(pid).parents()}
    except psutil.Error:
        return set()
