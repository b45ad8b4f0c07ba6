"""The environment of a job's ranks: ours, and the variables that torchrun would set."""

import os
import socket
import sysconfig
from collections.abc import Mapping

from tensorwire._base import settings
from tensorwire._bootstrap.secret import is_launchers, launchers_note
from tensorwire._tools.launch.roster import Incarnation


def job_environment(size: int, extra: Mapping[str, str], restarts: int = 0) -> dict[str, str]:
    """What every rank gets. `extra` overrules the rest."""
    job = os.urandom(16).hex()
    environment = dict(os.environ)
    for setting in (settings.STORE, settings.INCARNATION, settings.REPLACEMENT):
        environment.pop(setting.variable, None)  # It belongs to an enclosing job.
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Or each rank would repeat Python's warning.
        environment.setdefault("PYTHON_GIL", "1")
    if size > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    inherited = settings.SECRET.read()
    secret = inherited or os.urandom(32).hex().encode()
    if not inherited:
        environment[settings.SECRET.variable] = secret.decode()
    environment |= {
        settings.JOB.variable: job,
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "ROLE_WORLD_SIZE": str(size),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "TORCHELASTIC_RUN_ID": job,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": str(restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        **extra,
    }
    environment.pop(settings.LAUNCH.variable, None)
    if settings.SECRET.variable not in extra and (not inherited or is_launchers(inherited)):
        port = environment["MASTER_PORT"].strip().lstrip("+0")  # As torch's int() would read it.
        environment[settings.LAUNCH.variable] = launchers_note(secret, size, port)
    return environment


def rank_environment(incarnation: Incarnation) -> dict[str, str]:
    environment = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(incarnation.rank))
    environment[settings.INCARNATION.variable] = incarnation.name
    if incarnation.restart_count:
        environment["TORCHELASTIC_RESTART_COUNT"] = str(incarnation.restart_count)
    if incarnation.is_replacement:
        environment[settings.REPLACEMENT.variable] = "on"
    return environment


def _free_port() -> int:
    with socket.socket() as sock:
        try:
            sock.bind(("127.0.0.1", 0))
        except OSError:  # No IPv4 loopback. Only torch would have used the port.
            return 29500
        return int(sock.getsockname()[1])
