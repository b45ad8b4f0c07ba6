"""Making links of authenticated connections."""

import errno
import math
import os
import socket
import struct
import weakref
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from functools import reduce
from itertools import starmap
from operator import or_

import numpy as np
from numpy.typing import NDArray

from tensorwire import _core
from tensorwire._base import errors
from tensorwire._base.settings import RankSettings
from tensorwire._bootstrap import cgroups, yama
from tensorwire._bootstrap.needs import no_thread
from tensorwire._bootstrap.net.connection import Connection, decode, encode
from tensorwire._bootstrap.net.loop import READ, ready
from tensorwire._bootstrap.net.sockets import peer_process
from tensorwire._bootstrap.role import failure_message, raise_if_failed
from tensorwire._bootstrap.station import network_address

# What a rank tells each local peer: where its probe lies, the probe, and its CPUs as a bit mask.
_HELLO = struct.Struct("<Q16s512s")
# In place of the address, from a rank that has failed. The last field then says why.
_FAILED = 1

Probe = NDArray[np.uint8]
_probes: "weakref.WeakValueDictionary[int, Probe]" = weakref.WeakValueDictionary()


def new_probe() -> Probe:
    """Random bytes for one peer to find in our memory, which shows that its id for us is right."""
    probe = np.frombuffer(os.urandom(16), np.uint8).copy()
    _probes[probe.ctypes.data] = probe
    return probe


def finds_probe(pid: int, address: int, expected: bytes) -> bool:
    # A kernel may give our own id for the peer, and we hold a copy of the bytes that it sent.
    # That id is right only if the peer is one of our threads.
    return (pid != os.getpid() or address in _probes) and _core.can_reach(pid, address, expected)


def _wipe_probes() -> None:
    for probe in [*_probes.values()]:
        probe[:] = 0


os.register_at_fork(after_in_child=_wipe_probes)


class Links:
    """A rank's links to the other members, by their numbers in the engine."""

    def __init__(
        self, engine: _core.Engine, member: int, settings: RankSettings, hosts: dict[int, int]
    ) -> None:
        self.engine, self.member, self.settings = engine, member, settings
        self.hosts = hosts
        """Members that share a host have the same number."""
        self.transports = {member: "self"}
        self.reached: set[int] = set()
        """The peers whose probe we found, and whose memory we may therefore copy."""
        self.own_addresses: set[str] = set()
        """Those that links to other hosts use."""
        self._probes: dict[int, Probe] = {}  # A peer may look for its own after we have finished.
        self._cpus = {member: _own_cpus()}  # Of those on this host; 0 if it has not said.
        self._area: list[int] = []

    def host_of(self, member: int) -> int:
        return self.hosts.get(member, member)

    def transport_of(self, member: int) -> str:
        return self.transports.get(member, "")

    def has_greeted(self, peer: int) -> bool:
        return peer in self._probes

    def close(self) -> None:
        """No more links will be made."""
        while self._area:
            os.close(self._area.pop())

    def abandon(self) -> None:
        """End the links of an engine that has no communicator."""
        self.close()
        self.engine.stop()

    def keep_only(self, members: Collection[int]) -> None:
        for table in self.hosts, self.transports, self._probes, self._cpus:
            for member in table.keys() - members:
                del table[member]
        self.reached.intersection_update(members)

    def is_crowded(self, members: Iterable[int]) -> bool:
        masks = [self._cpus[member] for member in members if member in self._cpus]
        cpus = reduce(or_, masks).bit_count()
        # Ranks that TCP joins on one host do not tell each other their CPUs.
        usable = cpus + masks.count(0) * (cpus == 1)
        return len(masks) > min(usable, os.cpu_count() or 1, cgroups.cpu_quota())

    def prepare_memory(self, ranks_here: int) -> None:
        if not self._area:
            yama.admit_peers(self.settings, local_peers=1)
            self._area.append(_core.create_area(_area_bytes(ranks_here)))
            self.engine.attach_area(self.member, self._area[0])

    async def attach(
        self, peer: int, connection: Connection, ranks_here: int, deadline: float = math.inf
    ) -> None:
        sock = connection.socket
        if sock.family == socket.AF_UNIX:
            self.prepare_memory(ranks_here)
            self._cpus[peer] = await self._attach_shm(peer, sock, max(ranks_here, 2), deadline)
            self.transports[peer] = "shm"
            return
        if is_on_this_host(sock):
            self._cpus[peer] = 0
        self.own_addresses.update(filter(None, [network_address(connection)]))
        attach_tcp(self.engine, peer, connection, self.settings.host_timeout)
        self.transports[peer] = "tcp"

    async def _attach_shm(
        self, peer: int, sock: socket.socket, ranks_here: int, deadline: float
    ) -> int:
        """Swap doorbells and areas, and share the older one's rings. Returns the peer's CPUs."""
        engine, cross_memory = self.engine, self.settings.cross_memory
        with ExitStack() as unless_attached:
            made = []
            if self.member < peer:
                made.append(_core.create_link_memory(*_ring_bytes_and_cells(ranks_here)))
                unless_attached.callback(os.close, made[0])
            probe = self._probes[peer] = new_probe()
            address = probe.ctypes.data if cross_memory else 0
            hello = _HELLO.pack(address, probe.tobytes(), _own_cpus().to_bytes(512, "little"))
            fds = [engine.doorbell, *self._area, *made]
            answer, passed = await _swap(sock, hello, fds, deadline)
            for fd in passed:
                unless_attached.callback(os.close, fd)
                os.set_inheritable(fd, False)
            if len(answer) != _HELLO.size:
                raise errors.PeerLostError(f"rank {peer} was lost while joining", peer)
            address, expected, cpus = _HELLO.unpack(answer)
            if address == _FAILED:
                raise_if_failed(decode(cpus.rstrip(b"\0")))
            if len(passed) + len(made) != 3:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            # The kernel gives the id in our namespace, or 0 if the peer is outside it.
            pid = peer_process(sock)[0]
            if cross_memory and address != 0 and finds_probe(pid, address, expected):
                self.reached.add(peer)
            engine.attach_area(peer, passed[1])
            unless_attached.pop_all()
        os.close(passed.pop(1))
        doorbell, memory = *passed, *made
        pid = pid if peer in self.reached else 0
        engine.attach_shm(peer, sock.detach(), memory, doorbell, pid, -1)
        return int.from_bytes(cpus, "little")


def tell_of_failure(waiting: Iterable[socket.socket], rank: int, error: BaseException) -> None:
    message = failure_message(error, rank)
    message["failed"] = message["failed"][:400]
    for sock in waiting:
        with suppress(OSError):
            sock.setblocking(False)
            sock.send(_HELLO.pack(_FAILED, b"", encode(message)), socket.MSG_NOSIGNAL)


def start(engine: _core.Engine, rank: int, crowded: bool) -> None:
    try:
        engine.start(crowded)
    except (OSError, RuntimeError):
        raise no_thread(rank) from None


def attach_tcp(
    engine: _core.Engine, peer: int, connection: Connection, host_timeout: float
) -> None:
    """Make a link of the connection. What was posted on it goes out before the link's frames."""
    sock = connection.socket
    descriptor = sock.fileno()
    try:
        _, unsent, session = connection.detach()
        attaching = starmap(engine.attach_tcp, [(peer, descriptor, host_timeout, unsent, session)])
    except BaseException:
        if sock.fileno() < 0 <= descriptor:  # Nothing owns it now.
            os.close(descriptor)
        raise
    [_] = attaching  # No signal handler can run before the engine has it. See `interrupts`.


async def _swap(
    sock: socket.socket, hello: bytes, fds: list[int], deadline: float
) -> tuple[bytes, list[int]]:
    try:
        try:
            socket.send_fds(sock, [hello], fds, socket.MSG_NOSIGNAL)
        except ConnectionError:  # It never had a link to us, but may have said why.
            answer = sock.recv(_HELLO.size)
            return answer if answer.startswith(_FAILED.to_bytes(8, "little")) else b"", []
        await ready(sock, READ, deadline)
        return socket.recv_fds(sock, _HELLO.size, 3)[:2]
    except (ConnectionError, BlockingIOError):
        return b"", []
    except OSError as error:
        if error.errno == errno.ETOOMANYREFS:  # The limit also counts a user's that are in flight.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from None
        raise


def _ring_bytes_and_cells(ranks_here: int) -> tuple[int, int]:
    """Less for each link where there are many, so that all of a rank's stay near 10 MiB at most."""
    if ranks_here > 32:
        return 32 << 10, 0
    ring_bytes = 256 << 10 if ranks_here <= 8 else 128 << 10 if ranks_here <= 16 else 64 << 10
    return ring_bytes, min(64, 128 // (ranks_here - 1))


def _area_bytes(ranks_here: int) -> int:
    return 1 << 20 if ranks_here <= 8 else 512 << 10


def is_on_this_host(sock: socket.socket) -> bool:
    with suppress(OSError):  # The peer may have gone already.
        return sock.family == socket.AF_UNIX or bool(sock.getsockname()[0] == sock.getpeername()[0])
    return False


def _own_cpus() -> int:
    return sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < 4096)
