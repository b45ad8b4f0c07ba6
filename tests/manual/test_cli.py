"""The commands of docs/reference/cli.md and docs/reference/settings.md."""

import json
import re

import pytest
from support.hosts import SECRET
from support.manual import ROOT
from support.terminal import IMPORTS, output_of

import tensorwire as tw


def test_cli_version(snippets, terminal):
    command, shown = snippets
    assert terminal.run(command) == shown


def test_cli_run(snippets, terminal):
    program = "import os, sys\nprint(os.environ['WORLD_SIZE'], sys.argv[1:])"
    terminal.save(program, "train.py")
    terminal.save(program, "package/module.py")
    lines = terminal.run(*snippets).splitlines()
    assert lines[:4] == ["4 ['--lr', '0.1']"] * 4
    assert sorted(lines[4:]) == ["[rank 0] 2 []", "[rank 1] 2 []"]


@pytest.mark.slow
def test_cli_bench(snippets, terminal):
    table, data = map(terminal.run, snippets[0].splitlines())
    assert "8 B" in table and "1 MiB" in table
    report = json.loads(data)
    assert set(report) == {"ranks", "hosts", "transport", "arrays", "verified", "results"}
    assert (report["transport"], report["verified"]) == ("tcp", True)
    [result] = report["results"]
    assert set(result) == {"nbytes", "latency_us", "bandwidth_gb_per_s", "messages_per_s"}


@pytest.mark.slow
def test_cli_bench_between_hosts(snippets, terminal, network):
    settings, *lines = snippets[0].splitlines()
    shells = [
        terminal.start(f"{settings}\n{line}", host, {"TENSORWIRE_SECRET": SECRET})
        for line, host in zip(lines, network(2).hosts, strict=True)
    ]
    table, nothing = map(output_of, shells)
    assert "1 MiB" in table and "tcp" in table.lower()
    assert nothing == ""


def test_cli_doctor(snippets, terminal):
    output = terminal.run(*snippets)
    page = (ROOT / "docs/reference/cli.md").read_text()
    subjects = re.findall(r"^\| (\w[\w ]*) \|", page.partition("| Subject |")[2], re.M)
    assert subjects
    for subject in set(subjects) - {"Yama"}:
        assert re.search(rf"^{subject} +(yes|no|note) ", output, re.M), subject
    assert tw.__version__ in output


def test_settings_reach_the_ranks(snippets, terminal):
    program = """\
comm = tw.init()
print(comm.transport(1 - comm.rank), os.environ.get("TENSORWIRE_STORE"))
comm.barrier()
"""
    terminal.save(IMPORTS + program, "train.py")
    store = {"TENSORWIRE_STORE": f"file://{terminal.folder}/store"}
    assert terminal.run(*snippets, env=store) == "tcp None\n" * 2
