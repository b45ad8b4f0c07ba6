"""Asking this user's ranks on this host what they are doing."""

import contextlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import psutil

from tensorwire._base.deadline import Deadline
from tensorwire._bootstrap.net import sockets
from tensorwire._comm.observe.observer import SOCKET_NAME
from tensorwire._comm.observe.report import FORMAT, Report

_BATCH = 200  # Connections at a time, well within the usual descriptor limit.
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


@dataclass
class Rank:
    """It has a `report`, or else `silence` says why not."""

    job: str
    rank: int
    size: int
    pid: int
    report: Report | None = None
    silence: str = ""


def survey(seconds: float) -> list[Rank]:
    """Each rank has `seconds` to answer. They all have them at the same time."""
    names, ranks = _socket_names(), []
    for first in range(0, len(names), _BATCH):
        with contextlib.ExitStack() as stack:
            ranks += _ask(names[first : first + _BATCH], stack, seconds)
    return sorted(ranks, key=lambda rank: (rank.job, rank.rank))


def _ask(names: list[str], stack: contextlib.ExitStack, seconds: float) -> list[Rank]:
    connections = [_connect(name, stack) for name in names]
    deadline = Deadline(seconds)
    return [rank for rank, sock in filter(None, connections) if _read_answer(rank, sock, deadline)]


def _socket_names() -> list[str]:
    # Anyone may name a socket anything, so the table can hold any bytes.
    table = Path("/proc/net/unix").read_bytes().decode("ascii", "replace")
    found = (SOCKET_NAME.fullmatch(row.rpartition(" @")[2]) for row in table.split("\n"))
    return sorted({name[0] for name in found if name and int(name["user"]) == os.geteuid()})


def _connect(name: str, stack: contextlib.ExitStack) -> tuple[Rank, socket.socket] | None:
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    sock.setblocking(False)
    if sock.connect_ex("\0" + name):
        return None
    pid, user = sockets.peer_process(sock)
    parts = SOCKET_NAME.fullmatch(name)
    if parts is None or user != os.geteuid():
        return None
    return Rank(parts["job"], int(parts["rank"]), int(parts["size"]), pid), sock


def _read_answer(rank: Rank, sock: socket.socket, deadline: Deadline) -> bool:
    """Fill in the rank's answer. False if it has closed or exited meanwhile."""
    if _is_stopped(rank.pid):
        rank.silence = "it is stopped"
        return True
    answer = bytearray()
    try:
        sock.settimeout(max(deadline.left() or 0, 0.01))
        while piece := sock.recv(1 << 16):
            answer += piece
            sock.settimeout(max(deadline.left() or 0, 1))
        report = json.loads(answer)
    except TimeoutError:
        rank.silence = "it is busy in a call that holds the GIL, or starved of CPU time"
    except (OSError, ValueError):
        return False
    else:
        if isinstance(report, dict) and report.get("format") == FORMAT:
            rank.report = cast(Report, report)
        else:
            rank.silence = "it runs another version of tensorwire"
    return True


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in _STOPPED
    return False
