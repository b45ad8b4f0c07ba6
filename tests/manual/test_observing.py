"""The snippets of docs/guides/observing.md."""

import json
import re

import pytest
from support.children import wait_until
from support.terminal import IMPORTS


def without_ids_and_times(text):
    return re.sub(r"\b[0-9a-f]{12}\b|pid \d+|[\d.]+ s\b", "_", text).strip()


@pytest.mark.slow
def test_observing_a_deadlock(snippets, terminal, network):
    program, launch, status, shown = snippets
    [host] = network(1).hosts  # No other job can be seen from there.
    terminal.save(program)
    terminal.start(launch, host)
    wait_until(lambda: "Deadlock" in terminal.run(status, host))
    output = terminal.run(status, host).replace(str(terminal.folder), "/home/you")
    assert without_ids_and_times(output) == without_ids_and_times(shown)


def test_observing_stats(snippets, terminal):
    exchange = "comm = tw.init()\ncomm.sendrecv(np.ones(100), 1 - comm.rank, 1 - comm.rank)\n"
    terminal.save(IMPORTS + exchange + snippets[0], "app.py")
    output = terminal.run("tensorwire run -n 2 app.py")
    assert re.fullmatch(r"(sent 800 bytes, waited \d+\.\d s\n){2}", output)


def test_observing_a_trace(snippets, terminal):
    terminal.save(f"{IMPORTS}tw.init().all_reduce(np.ones(4))", "train.py")
    terminal.run(*snippets)
    events = json.loads((terminal.folder / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if "all_reduce" in event.get("name", "")}) == 4
