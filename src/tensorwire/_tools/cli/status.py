"""`tensorwire status`: what this user's ranks on this host are doing."""

import json
import time
from typing import Annotated

import typer

_MOST_LISTED = 8
_SECOND_LOOK_SECONDS = 0.3


def status(
    everything: Annotated[
        bool, typer.Option("--all", "-a", help=f"List more than {_MOST_LISTED} of each thing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a rank may take to answer.")
    ] = 3.0,
) -> None:
    """Show what each rank of your jobs on this host is waiting for, and name any deadlock."""
    from tensorwire._comm.observe import deadlock, wording
    from tensorwire._comm.observe.survey import survey

    if not 0 < timeout <= 3600:
        raise typer.BadParameter("expected above 0 and up to 3600 seconds", param_hint="--timeout")
    try:
        ranks = survey(timeout)
        reports, cycles = [rank.report for rank in ranks if rank.report], []
        if deadlock.cycles(reports, reports):  # It is a deadlock only if it lasts.
            time.sleep(_SECOND_LOOK_SECONDS)
            ranks = survey(timeout)
            cycles = deadlock.cycles(reports, [rank.report for rank in ranks if rank.report])
    except OSError as error:
        raise SystemExit(f"tensorwire status: cannot look for jobs: {error}") from None
    if not as_json:
        print(*wording.lines(ranks, cycles, None if everything else _MOST_LISTED), sep="\n")
        return
    deadlocks = [
        {
            "cycle": [{key: step.report.get(key) for key in ("job", "rank")} for step in one.steps],
            "certain": one.certain,
        }
        for one in cycles
    ]
    print(json.dumps({"ranks": [vars(rank) for rank in ranks], "deadlocks": deadlocks}, indent=2))
