"""`tensorwire bench`. Nothing here depends on how fast the machine is."""

import json
import os
import pty
import subprocess
import sys

import pytest
from support.children import DEADLINE
from support.hosts import Network
from support.ranks import ranks
from typer.testing import CliRunner

from tensorwire._tools import bench
from tensorwire._tools.cli import app

BRIEF = ["--seconds", "0.001"]


def test_alone_it_starts_two_ranks_and_shows_a_bar_and_a_table(tensorwire):
    terminal, its_end = pty.openpty()
    job = tensorwire.start(
        "bench", "--sizes", "0, 1.5k,1MiB", *BRIEF, stderr=its_end, env={"TERM": "xterm"}
    )
    os.close(its_end)
    with open(terminal, "rb", buffering=0) as screen:
        shown = b""
        while b"1 MiB" not in shown:
            shown += screen.read(4096)
        title, _, *rows, last = job.communicate(timeout=DEADLINE)[0].splitlines()
    assert b"Measuring" in shown and b"67%" in shown
    assert job.returncode == 0 and "by shm" in title and "verified" in last
    assert [row.split()[:2] for row in rows] == [["0", "B"], ["1.5", "KiB"], ["1", "MiB"]]


def test_under_a_launcher_rank_0_reports_on_the_last_rank(tensorwire):
    options = ["--json", "--transport", " TCP", "--sizes", "8,100000", *BRIEF]
    result = tensorwire("run", "-n", 3, "-m", "tensorwire", "bench", *options)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert (report["ranks"], report["transport"], report["verified"]) == ([0, 2], "tcp", True)
    assert [row["nbytes"] for row in report["results"]] == [8, 100000]
    for row in report["results"]:
        assert row["latency_us"] > 0 and row["messages_per_s"] > 0
        bytes_per_s = row["messages_per_s"] * row["nbytes"]
        assert row["bandwidth_gb_per_s"] * 1e9 == pytest.approx(bytes_per_s)


@pytest.mark.slow
def test_it_sends_tensors(tensorwire):
    result = tensorwire("bench", "--torch", "--json", "--sizes", "64", *BRIEF)
    assert (json.loads(result.stdout)["arrays"], result.stderr) == ("torch", "")


class Damaging:
    """A communicator that flips one bit of one message, as `method` sends it."""

    def __init__(self, comm, method):
        self._comm, self._method, self._calls = comm, method, 0

    def __getattr__(self, name):
        def damaged(value, *rest):
            self._calls += 1
            if self._calls == 1:
                value = value.copy()
                value[-1] ^= 1
            return getattr(self._comm, name)(value, *rest)

        return damaged if name == self._method else getattr(self._comm, name)


@pytest.mark.parametrize(("sender", "method"), [(0, "send"), (1, "send"), (0, "isend")])
@ranks(2, paths=["shm"])
def test_one_wrong_bit_fails_both_ranks(comm, sender, method):
    pair = Damaging(comm, method) if comm.rank == sender else comm
    with pytest.raises(bench.CorruptionError, match="100 B"):
        bench.Link(pair, 0.001, lambda array: array).measure(100)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--sizes", "8,,16"),
        ("--sizes", "-1"),
        ("--sizes", "big"),
        ("--sizes", "900TiB"),
        ("--seconds", "0"),
        ("--seconds", "nan"),
        ("--transport", "udp"),
    ],
)
def test_a_bad_option_is_named(option, value):
    result = CliRunner().invoke(app, ["bench", option, value])
    assert result.exit_code == 2 and option in result.output


def test_a_bad_setting_is_named_without_a_traceback(tensorwire):
    result = tensorwire("bench", env={"TENSORWIRE_BUDGET": "lots"})
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "TENSORWIRE_BUDGET='lots'" in result.stderr


@pytest.mark.slow
def test_it_measures_the_link_between_two_hosts():
    with Network(2) as network:
        first = network.hosts[0]
        job = {"WORLD_SIZE": 2, "TENSORWIRE_STORE": first.url(), "TENSORWIRE_SECRET": "secret"}
        command = [sys.executable, "-m", "tensorwire", "bench", "--json", "--sizes=16k", *BRIEF]
        first.slow("200mbit")
        ends = [
            host.popen(command, job | {"RANK": rank}, stdout=subprocess.PIPE)
            for rank, host in enumerate(network.hosts)
        ]
        report, silence = (end.communicate(timeout=DEADLINE)[0] for end in ends)
    report = json.loads(report)
    assert (report["hosts"], report["transport"], silence) == (["host0", "host1"], "tcp", b"")
    # The link carries 0.025 GB/s, and a burst of an eighth of each window on top.
    assert 0 < report["results"][0]["bandwidth_gb_per_s"] < 0.03
