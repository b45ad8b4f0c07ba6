"""`tensorwire doctor`: which fast paths work on this machine."""

import json
from typing import Annotated

import typer


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Say which fast paths work on this machine, and why not where they do not.

    Exits with status 1 only if jobs cannot run.
    """
    from tensorwire._tools.doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            print(f"{finding.subject:<15}{finding.verdict:<8}{finding.detail}", flush=True)
    if as_json:
        print(json.dumps([vars(finding) for finding in findings], indent=2))
    raise typer.Exit(int(any(finding.verdict == "broken" for finding in findings)))
