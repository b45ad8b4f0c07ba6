"""`tensorwire status`: what this user's ranks on this host are doing."""

import json
import time
from typing import Annotated

import typer

_MOST_LISTED = 8
_SECOND_LOOK_SECONDS = 0.3


def status(
    job: Annotated[
        str | None,
        typer.Option(
            "--job",
            "-j",
            metavar="JOB",
            help="Show only this job: the start of its id, its name or script, or a process id.",
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help=f"List more than {_MOST_LISTED} of each thing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a rank may take to answer.")
    ] = 3.0,
) -> None:
    """Show what each of your ranks on this host waits for, and name slow ranks and deadlocks."""
    from tensorwire._comm.observe import choosing, deadlock, slowness, wording
    from tensorwire._comm.observe.survey import survey

    if not 0 < timeout <= 3600:
        raise typer.BadParameter("expected above 0 and up to 3600 seconds", param_hint="--timeout")
    if job == "":
        raise typer.BadParameter("expected an id, a name, a script or a pid", param_hint="--job")
    try:
        ranks = survey(timeout)
        reports, cycles = [rank.report for rank in ranks if rank.report], []
        if deadlock.cycles(reports, reports):  # It is a deadlock only if it lasts.
            time.sleep(_SECOND_LOOK_SECONDS)
            ranks = survey(timeout)
            cycles = deadlock.cycles(reports, [rank.report for rank in ranks if rank.report])
    except OSError as error:
        raise SystemExit(f"tensorwire status: cannot look for jobs: {error}") from None
    slow = slowness.slow_ranks([one.report for one in ranks if one.report])
    # The last rank to reach a deadlock has waited least, but that is not the news.
    stuck = {step.report["job"] for one in cycles for step in one.steps}
    slow = [one for one in slow if one.job not in stuck]
    if job is not None:  # Only now, since waits may lead through other jobs.
        chosen = choosing.jobs_matching(job, ranks)
        if not chosen:
            raise SystemExit("tensorwire status: " + "\n".join(wording.no_match(job, ranks)))
        ranks = [rank for rank in ranks if rank.job in chosen]
        slow = [one for one in slow if one.job in chosen]
        cycles = [one for one in cycles if chosen & {step.report["job"] for step in one.steps}]
    if not as_json:
        print(*wording.lines(ranks, cycles, slow, None if everything else _MOST_LISTED), sep="\n")
        return
    deadlocks = [
        {
            "cycle": [{key: step.report.get(key) for key in ("job", "rank")} for step in one.steps],
            "certain": one.certain,
        }
        for one in cycles
    ]
    answer = {"ranks": [*map(vars, ranks)], "deadlocks": deadlocks, "slow": [*map(vars, slow)]}
    print(json.dumps(answer, indent=2))
