"""`tensorwire status`, as one rank of a test sees the others."""

import json

from support.children import wait_until
from typer.testing import CliRunner

from tensorwire._tools.cli import app


def status(*options):
    result = CliRunner().invoke(app, ["status", "--timeout", "20", *map(str, options)])
    assert result.exit_code == 0, result.output
    return result.output


def status_json(*options):
    return json.loads(status("--json", *options))


def report_of(pid):
    (report,) = [one["report"] for one in status_json("--job", pid)["ranks"] if one["pid"] == pid]
    return report


def until_blocked(pid, thread="MainThread"):
    """Returns the operations that this thread of the process then waits for."""

    def awaited():
        report = report_of(pid)
        ids = [one["id"] for one in report["threads"] if one["name"] == thread]
        return [one for one in report["operations"] if one["wait"] and one["wait"]["thread"] in ids]

    return wait_until(awaited)
