"""What the launcher left in the environment: who we are, and where the ranks can meet."""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator
from datetime import timedelta

from tensorwire._base import settings, sha256
from tensorwire._base.typed import variable as _text
from tensorwire._bootstrap import slurm
from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.hosts import split_endpoint
from tensorwire.stores._base import Store, UnavailableError
from tensorwire.stores._served import LocalStore
from tensorwire.stores._tcp import TCPEndpoint
from tensorwire.stores._urls import open_url, split_query
from tensorwire.stores._wrappers import TorchStore

_DERIVED_PORTS = range(20000, 29000)  # Below torch's usual ports and the kernel's ephemeral ones.


class NoStoreError(ValueError):
    """Nothing in the environment says where to meet."""


def _number(variable: str) -> int | None:
    if not (text := _text(variable)):
        return None
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError(f"{variable}={text!r} is not valid: expected a whole number")
    return int(text)


def _identity_variables() -> tuple[str, str] | None:
    """The innermost launcher's pair: srun may start mpirun, and either may start torchrun."""
    pairs = [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ]
    alone = slurm.has_no_fellow_tasks()
    if not alone or _text("MPI_LOCALNRANKS"):  # Else they are srun's, from --mpi=pmi2.
        pairs.append(("PMI_RANK", "PMI_SIZE"))
    if slurm.in_step() and not alone:
        tasks = "SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        pairs.append(("SLURM_PROCID", tasks))
    complete = (pair for pair in pairs if all(map(_text, pair)))
    partial = (pair for pair in pairs if any(map(_text, pair)))
    return next(complete, None) or next(partial, None)


def identify(rank: int | None, size: int | None, store: object = None) -> tuple[int, int]:
    """Fill in what the caller left out, from the store's URL and then from the launcher."""
    in_url = _identity_in_url(store)
    for key, given in ("rank", rank), ("world_size", size):
        if given is not None and in_url.get(key, given) != given:
            raise ValueError(f"the store URL says {key}={in_url[key]}, but the call says {given}")
    rank, size = in_url.get("rank", rank), in_url.get("world_size", size)
    variables = _identity_variables()
    if (size == 1 and rank is None) or (rank, size, variables) == (None, None, None):
        return 0, 1
    rank_variable, size_variable = variables or ("RANK", "WORLD_SIZE")
    rank_origin = "rank " if rank is not None else f"{rank_variable}="
    size_origin = "size " if size is not None else f"{size_variable}="
    size = _number(size_variable) if size is None else size
    rank = _number(rank_variable) if rank is None else rank
    if size is None:
        raise ValueError(f"the size is not known: pass size= or set {size_variable}")
    if rank is None and size != 1:
        raise ValueError(f"the rank is not known: pass rank= or set {rank_variable}")
    if (rank or 0) >= size:
        raise ValueError(f"{rank_origin}{rank} is out of range for {size_origin}{size}")
    return rank or 0, size


def _identity_in_url(store: object) -> dict[str, int]:
    if store is not None:
        return split_query(store)[1] if isinstance(store, str) else {}
    with _blaming_the_setting():
        return split_query(settings.STORE.read())[1]


def configured_store(*, may_serve: bool) -> Store | None:
    url = settings.STORE.read()
    with _blaming_the_setting():
        return open_url(url, may_serve=may_serve) if url else None


@contextlib.contextmanager
def _blaming_the_setting() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise type(error)(f"{settings.STORE.variable} is not valid: {error}") from None


def master() -> tuple[str, int | None]:
    """The host in `MASTER_ADDR`, and the port in it or in `MASTER_PORT`."""
    text, port = _text("MASTER_ADDR"), _port_variable()
    try:
        host, its_port = split_endpoint(text) if text else ("", None)
        if port and its_port and port != its_port:
            raise ValueError(f"its port is not that of MASTER_PORT={port}")
    except ValueError as error:
        raise ValueError(f"MASTER_ADDR={text!r} is not valid: {error}") from None
    return host, port or its_port


def master_if_valid() -> tuple[str, int | None]:
    """For uses that can do without it. A job that never needs `MASTER_ADDR` may have any."""
    with contextlib.suppress(ValueError):
        return master()
    with contextlib.suppress(ValueError):
        return "", _port_variable()
    return "", None


def _port_variable() -> int | None:
    port = _number("MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"MASTER_PORT={port} is not valid: expected 1 to 65535")
    return port


def find_store(name: str, *, may_serve: bool) -> Store:
    if store := configured_store(may_serve=may_serve):
        return store
    host, port = master_if_valid()
    port = _port_variable() or port
    if _text("TORCHELASTIC_USE_AGENT_STORE").lower() == "true" and _text("MASTER_ADDR") and port:
        return _AgentStore(master()[0], port)
    if job := _job_on_one_host(host, port):
        return LocalStore(f"tensorwire-store-{_digest(job, name).hex()}", may_serve=may_serve)
    host = master()[0] or (slurm.first_host() if slurm.in_step() else "")
    port = _store_port(port)
    if not host or not port:
        unset = " and ".join(["MASTER_ADDR"] * (not host) + ["MASTER_PORT"] * (not port))
        raise NoStoreError(
            "the ranks have no store to meet in: pass store=, or set TENSORWIRE_STORE (such as "
            f"tcp://HOST:PORT, where HOST runs rank 0), or set {unset}"
        )
    return TCPEndpoint(host, port, may_serve=may_serve)


def _store_port(master_port: int | None) -> int | None:
    """A port that every rank works out alike. It is never `MASTER_PORT`, which is torch's."""
    allowed = [port for port in settings.PORTS.read() if port != master_port]
    if master_port and not allowed:
        return master_port + 1 if master_port < 65535 else master_port - 1
    job = str(master_port or "") or slurm.job() or _open_mpi_job()
    ports = allowed or _DERIVED_PORTS
    return ports[int.from_bytes(_digest(job)) % len(ports)] if job else None


def _digest(*parts: str) -> bytes:
    return sha256.digest(ascii(parts).encode())[:16]


def _job_on_one_host(host: str, port: int | None) -> str:
    """An id for the job if all its ranks are known to share this host, else nothing."""

    def same(local: str, world: str) -> bool:
        return bool(_text(local)) and _text(local) == _text(world)

    if job := settings.JOB.read():
        return job
    if same("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"):
        return _open_mpi_job() or f"mpirun {os.getppid()}"
    if same("MPI_LOCALNRANKS", "PMI_SIZE"):
        return f"mpirun {_hydra_proxy()}"
    if slurm.job() and _text("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == "1":
        under_mpirun = _text("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
        if not under_mpirun and _text("WORLD_SIZE") in ("", _text("SLURM_NTASKS")):
            return slurm.job()
    all_here = sockets.is_loopback(host) or same("LOCAL_WORLD_SIZE", "WORLD_SIZE")
    if _text("MASTER_ADDR") and port and all_here:
        return f"port {port}"
    return ""


def _open_mpi_job() -> str:
    # Version 4 makes its namespace from 16 bits of a hash, so its random job key goes in too.
    job = _text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    return job and f"openmpi {job} {_text('OMPI_MCA_orte_precondition_transports')}"


def _hydra_proxy() -> int:
    """MPICH puts no job id in the environment. Its proxy's process id serves as one."""
    try:
        with socket.fromfd(int(_text("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            pid = sockets.peer_process(sock)[0]
    except (OSError, ValueError):
        return os.getppid()
    return os.getppid() if pid == os.getpid() else pid  # Older gVisor answers with our own.


class _AgentStore(Store):
    """The store that torchrun's agent serves at `MASTER_PORT`."""

    def __init__(self, host: str, port: int) -> None:
        import torch.distributed  # noqa: F401  (here, so that Ctrl-C can interrupt it)

        self.host, self._port = host, port

    def _set(self, key: str, value: bytes) -> None:
        _connect_to_agent(self.host, self._port, os.getpid()).set(key, value)

    def _get(self, key: str) -> bytes | None:
        return _connect_to_agent(self.host, self._port, os.getpid()).get(key)


@functools.cache  # Connecting costs a reverse name look-up, which can take seconds.
def _connect_to_agent(host: str, port: int, pid: int) -> Store:
    from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

    try:
        return TorchStore(TCPStore(host, port, is_master=False, timeout=timedelta(seconds=30)))
    except DistError as error:
        where = sockets.describe((host, port))
        raise UnavailableError(f"torchrun's store at {where} does not answer ({error})") from None
