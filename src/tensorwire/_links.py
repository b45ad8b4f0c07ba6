"""Turning the rendezvous's sockets into an engine with a link to every rank."""

import math
import os
import socket
import struct
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorwire import _core, _errors, _settings
from tensorwire._rendezvous import Mesh

# What a rank tells each local peer: where its probe lies, the probe, and its CPUs as a bit mask.
_HELLO = struct.Struct("<Q16s512s")
_PROBE = np.frombuffer(os.urandom(16), np.uint8)


@dataclass(frozen=True)
class LinkSettings:
    """Read before joining, so that a malformed setting fails at once."""

    budget: int
    recycle_limit: int
    cross_memory: bool
    host_timeout: float

    @classmethod
    def read(cls) -> "LinkSettings":
        return cls(
            _settings.BUDGET.read(),
            _settings.RECYCLE_LIMIT.read(),
            _settings.CROSS_MEMORY.read(),
            _settings.HOST_TIMEOUT.read(),
        )


def connect(
    mesh: Mesh, settings: LinkSettings, timeout: float | None
) -> tuple[_core.Engine, list[str]]:
    """Take over the mesh's sockets. Returns the running engine, and each rank's transport."""
    deadline = None if timeout is None else time.monotonic() + max(timeout, 10)
    engine = _core.Engine(mesh.rank, mesh.size, settings.budget, settings.recycle_limit)
    transports = ["self"] * mesh.size
    ranks_here = 1 + sum(map(_is_on_this_host, mesh.sockets.values()))
    cpus = _own_cpus()
    # Every rank takes its peers in ascending order, so these exchanges cannot deadlock.
    for peer, sock in sorted(mesh.sockets.items()):
        if sock.family != socket.AF_UNIX:
            transports[peer] = "tcp"
            engine.attach_tcp(peer, sock.detach(), settings.host_timeout)
            continue
        transports[peer] = "shm"
        sock.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
        try:
            cpus |= _attach_shm(engine, mesh.rank, peer, sock, ranks_here, settings)
        except ConnectionError:
            raise _errors.PeerLostError(f"rank {peer} was lost while joining", peer) from None
        except TimeoutError:
            raise _errors.TimeoutError(
                f"rank {mesh.rank} timed out waiting for rank {peer} to set up shared memory"
            ) from None
    # Ranks that TCP joins on one host do not tell each other their CPUs.
    usable = cpus.bit_count() + (ranks_here - 1 - transports.count("shm")) * (cpus.bit_count() == 1)
    engine.start(ranks_here > min(usable, os.cpu_count() or 1, _cpu_quota()))
    return engine, transports


def _attach_shm(
    engine: _core.Engine,
    rank: int,
    peer: int,
    sock: socket.socket,
    ranks_here: int,
    settings: LinkSettings,
) -> int:
    """Swap doorbells, and share the rings that the lower rank makes. Returns the peer's CPUs."""
    with ExitStack() as unless_attached:
        made = [_core.create_link_memory(*_ring_bytes_and_cells(ranks_here))] if rank < peer else []
        for fd in made:
            unless_attached.callback(os.close, fd)
        address = _PROBE.ctypes.data if settings.cross_memory else 0
        hello = _HELLO.pack(address, _PROBE.tobytes(), _own_cpus().to_bytes(512, "little"))
        socket.send_fds(sock, [hello], [engine.doorbell, *made])
        answer, passed, _, _ = socket.recv_fds(sock, _HELLO.size, 2)
        for fd in passed:
            unless_attached.callback(os.close, fd)
            os.set_inheritable(fd, False)
        if len(answer) != _HELLO.size:
            raise ConnectionResetError
        if len(passed) + len(made) != 2:
            raise _errors.Error(
                f"rank {rank} ran out of file descriptors while joining; raise `ulimit -n`"
            )
        address, probe, cpus = _HELLO.unpack(answer)
        # The kernel gives the id in our namespace, or 0 if the peer is outside it.
        pid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        reachable = settings.cross_memory and address != 0 and _core.can_reach(pid, address, probe)
        unless_attached.pop_all()
    doorbell, memory = *passed, *made
    engine.attach_shm(peer, sock.detach(), memory, doorbell, pid if reachable else 0)
    return int.from_bytes(cpus, "little")


def _ring_bytes_and_cells(ranks_here: int) -> tuple[int, int]:
    """Less for each link where there are many, so that all of a rank's stay near 10 MiB at most."""
    if ranks_here > 32:
        return 32 << 10, 0
    ring_bytes = 256 << 10 if ranks_here <= 8 else 128 << 10 if ranks_here <= 16 else 64 << 10
    return ring_bytes, min(256, 512 // (ranks_here - 1))


def _is_on_this_host(sock: socket.socket) -> bool:
    with suppress(OSError):  # The peer may have gone already.
        return sock.family == socket.AF_UNIX or bool(sock.getsockname()[0] == sock.getpeername()[0])
    return False


def _own_cpus() -> int:
    return sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < 4096)


def _cpu_quota() -> float:
    """How many cores' worth of time the container may use, under cgroups version 2 or 1."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf
