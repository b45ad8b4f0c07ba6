"""torchrun's options, as `tensorwire run` takes them or turns them down."""

import importlib.util
import os
import re
import subprocess
import sys
from typing import NoReturn

import typer

from tensorwire._base import typed
from tensorwire._bootstrap.net import hosts, sockets

_RANK_LIMIT = 4096
_TAKEN = (
    *("nproc-per-node", "nnodes", "node-rank", "standalone", "master-addr", "master-port"),
    *("max-restarts", "module", "no-python"),
)
_LEFT_TO_TORCHRUN = (
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "local-addr", "monitor-interval"),
    *("start-method", "event-log-handler", "role", "run-path", "numa-binding", "shutdown-timeout"),
    *("log-dir", "logs-specs", "r", "redirects", "t", "tee", "local-ranks-filter"),
    *("duplicate-stdout-filters", "duplicate-stderr-filters", "signals-to-handle"),
    *("virtual-local-rank", "use-env"),
)
_COUNT_DEVICES = (
    "import sys; from torch.distributed.run import determine_local_world_size as count; "
    "print(count(sys.argv[1]))"
)


def option_name(name: str) -> str:
    """Take underscores, and any beginning that fits just one of torchrun's options."""
    name = name.replace("_", "-")
    fitting = [known for known in (*_TAKEN, *_LEFT_TO_TORCHRUN) if known.startswith(name)]
    if len(name) > 2 and len(fitting) == 1:
        name = fitting[0]
    if name in _LEFT_TO_TORCHRUN:
        _point_to_torchrun("-" * min(len(name), 2) + name, "only torchrun has this option")
    return name


def check_single_run(nnodes: str, node_rank: int, max_restarts: int) -> None:
    if not re.fullmatch(r"1(\s*:\s*1)?", typed.unquoted(nnodes)):
        _point_to_torchrun("--nnodes", "this launcher starts ranks on one node")
    if node_rank:
        _point_to_torchrun("--node-rank", "this launcher starts ranks on one node")
    if max_restarts:
        reason = "this launcher restarts only the rank that failed, with --restarts N, never all"
        _point_to_torchrun("--max-restarts", reason)


def rank_count(text: str) -> int:
    text = typed.unquoted(text).lower()
    if text == "cpu" or (text == "auto" and not importlib.util.find_spec("torch")):
        return len(os.sched_getaffinity(0))
    if text in ("auto", "gpu", "xpu"):
        # In a process of its own: the launcher forks, and lives as long as the job.
        command = [sys.executable, "-P", "-c", _COUNT_DEVICES, text]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise typer.BadParameter(f"cannot count the devices for {text!r} ({reason})")
        return int(done.stdout.split()[-1])
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not 0 < int(text) <= _RANK_LIMIT:
        raise typer.BadParameter(f"expected 1 to {_RANK_LIMIT}, cpu, gpu, xpu or auto")
    return int(text)


def master_variables(address: str | None, port: int | None) -> dict[str, str]:
    if address is None:
        return {"MASTER_PORT": str(port)} if port else {}
    try:
        host, its_port = hosts.split_endpoint(address)
        if port and its_port and port != its_port:
            raise ValueError("its port is not that of --master-port")
        is_here = sockets.is_this_host(host)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--master-addr") from None
    if not is_here:
        _point_to_torchrun("--master-addr", f"rank 0 runs on this host, and {host} is another")
    return {"MASTER_ADDR": host} | master_variables(None, port or its_port)


def _point_to_torchrun(option: str, reason: str) -> NoReturn:
    raise typer.BadParameter(
        f"{reason}. Use torchrun itself; for a script that asks for gloo: "
        "tensorwire exec --replace-gloo -- torchrun ...",
        param_hint=option,
    )
