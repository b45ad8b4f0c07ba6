"""The launcher's side of `tensorwire run --trace`."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import typer

from tensorwire._base import settings
from tensorwire._comm.observe import recording, timeline


@contextlib.contextmanager
def traced(path: Path) -> Iterator[dict[str, str]]:
    """Give the environment that makes ranks record, and afterwards write their trace to `path`."""
    with contextlib.ExitStack() as stack:
        try:
            out = stack.enter_context(path.open("w"))
            # It has no name, so even a launcher that is killed leaves nothing.
            sink = stack.enter_context(tempfile.TemporaryFile())
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="--trace") from None
        yield {settings.TRACE_SINK.variable: f"/proc/{os.getpid()}/fd/{sink.fileno()}"}
        recordings = recording.read(sink)
        try:
            with out:
                timeline.write(recordings, out)
        except OSError as error:
            raise SystemExit(f"tensorwire run: cannot write the trace to {path}: {error}") from None
    if dropped := sum(one.dropped for one in recordings):
        print(
            f"tensorwire run: the trace lacks {dropped:,} operations; "
            f"it holds at most the first {recording.MOST_EVENTS:,} of each rank",
            file=sys.stderr,
        )
