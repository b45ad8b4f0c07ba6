"""Libraries that have no ranks, each made into a `Library` of two in the thinnest way.

A loop that polls also yields. Two ranks on one core would otherwise wait out each other's slices.
"""

import ctypes
import os
import socket
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite.libraries import Library

# How far a sender may run ahead. iceoryx2 sets memory aside for each.
_QUEUED_LOANS = 4


class _Pair:
    """Pipes between the two ranks, for barriers and for setting up. Nothing timed uses them."""

    def __init__(self, folder: Path) -> None:
        self.rank = int(os.environ["RANK"])
        self.peer = 1 - self.rank
        os.mkfifo(folder / f"to-{self.rank}")
        while not (folder / f"to-{self.peer}").exists():
            os.sched_yield()
        ends = {}
        for rank in range(2):  # Opening waits for the other end, so both go in one order.
            mode = os.O_RDONLY if rank == self.rank else os.O_WRONLY
            ends[rank] = Connection(os.open(folder / f"to-{rank}", mode))
        self._in, self._out = ends[self.rank], ends[self.peer]

    def swap(self, value: object = None) -> Any:
        self._out.send(value)
        return self._in.recv()

    def library(self, owner: object = None, **calls: Any) -> Library:
        return Library(self.rank, 2, owner, barrier=self.swap, **calls)


def pyzmq(folder: Path) -> Library:
    import zmq

    pair, context = _Pair(folder), zmq.Context()
    end = context.socket(zmq.PAIR)
    (end.connect if pair.rank else end.bind)(f"ipc://{folder}/pyzmq")
    return pair.library(
        end,
        # No copy is safe here, because an array is next written once its answer has come.
        send=lambda x, _: end.send(x, copy=False),
        recv_into=lambda x, _: end.recv_into(x),
        close=lambda: context.destroy(linger=0),
    )


def python_ssl(folder: Path) -> Library:
    """Blocking sockets on loopback, with TLS 1.3 and the cipher that we use."""
    import ssl

    pair, key, certificate = _Pair(folder), folder / "key.pem", folder / "certificate.pem"
    if pair.rank == 0:
        request = "req -x509 -newkey ed25519 -nodes -subj /CN=localhost"
        command = ["openssl", *request.split(), "-keyout", str(key), "-out", str(certificate)]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            pair.swap(listener.getsockname())
            end = context.wrap_socket(listener.accept()[0], server_side=True)
    else:
        plain = socket.create_connection(pair.swap())
        context = ssl.create_default_context(cafile=certificate)
        end = context.wrap_socket(plain, server_hostname="localhost")
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if end.cipher()[0] != "TLS_AES_128_GCM_SHA256":
        raise RuntimeError(f"the ssl module chose another cipher than ours: {end.cipher()}")

    def recv_into(x: Any, _: int) -> None:
        rest = x.data.cast("B")
        while rest:
            if not (got := end.recv_into(rest)):
                raise ConnectionError("the peer has gone")
            rest = rest[got:]

    return pair.library(end, send=lambda x, _: end.sendall(x), recv_into=recv_into, close=end.close)


def iceoryx2(folder: Path) -> Library:
    """It polls, which is its fastest way. A plain send copies into a loan, and out of it."""
    import iceoryx2 as iox2

    pair, config = _Pair(folder), iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(str(folder))
    config.global_cfg.prefix = iox2.FileName.new(f"{folder.name}_")
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)

    def service(rank: int) -> Any:
        return (
            node.service_builder(iox2.ServiceName.new(f"to-{rank}"))
            .publish_subscribe(iox2.Slice[ctypes.c_float])
            .payload_alignment(iox2.Alignment.new(64))
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(_QUEUED_LOANS)
            .enable_safe_overflow(False)
        )

    subscriber = service(pair.rank).create().subscriber_builder().create()
    pair.swap()
    publisher = (
        service(pair.peer)
        .open()
        .publisher_builder()
        .max_loaned_samples(4)  # With the default, its pool sometimes runs out.
        .allocation_strategy(iox2.AllocationStrategy.PowerOfTwo)
        .create()
    )
    held: Any = None  # the sample that the last array from `loan` or `take` lies in

    def elements(count: int) -> Any:
        return np.frombuffer((ctypes.c_float * count).from_address(held.payload_ptr), np.float32)

    def loan(count: int) -> Any:
        nonlocal held
        held = publisher.loan_slice_uninit(count)
        return elements(count)

    def take(_: int) -> Any:
        nonlocal held
        while (held := subscriber.receive()) is None:
            os.sched_yield()
        return elements(held.header.number_of_elements)

    def send(x: Any, _: int) -> None:
        sample = publisher.loan_slice_uninit(x.size)
        ctypes.memmove(sample.payload_ptr, x.ctypes.data, x.nbytes)
        sample.assume_init().send()

    def recv_into(x: Any, _: int) -> None:
        while (sample := subscriber.receive()) is None:
            os.sched_yield()
        ctypes.memmove(x.ctypes.data, sample.payload_ptr, x.nbytes)

    def give(*_: object) -> None:
        held.assume_init().send()

    def close() -> None:
        """This segment is meant to outlast every node, but no later job has this prefix."""
        for segment in Path("/dev/shm").glob(f"{folder.name}_*.global_mgmt"):
            segment.unlink(missing_ok=True)

    calls = {"send": send, "recv_into": recv_into, "loan": loan, "give": give, "take": take}
    return pair.library(node, **calls, close=close)


def nixl(folder: Path) -> Library:
    """A send is a prepared write into the peer's array, with a notification. Both sides poll."""
    for name in ("NIXL_ETCD_ENDPOINTS", "NIXL_TCPSTORE_ENDPOINT"):
        os.environ.pop(name, None)
    from nixl_cu12 import nixl_agent, nixl_agent_config

    pair = _Pair(folder)
    config = nixl_agent_config(
        enable_prog_thread=False,  # It would take a core from the ranks, which poll anyway.
        enable_listen_thread=False,
        capture_telemetry=False,
        backends=["UCX"],
    )
    agent, peer = nixl_agent(f"rank{pair.rank}", config), f"rank{pair.peer}"
    writes: dict[int, Any] = {}
    registered: list[tuple[Any, list[Any]]] = []  # The arrays must outlive their registration.
    arrived = 0

    def forget() -> None:
        while writes:
            writes.popitem()[1].release()
        if registered:
            agent.remove_remote_agent(peer)
            agent.deregister_memory(registered[0][0])
            registered.clear()

    def register(xs: list[Any]) -> None:
        forget()
        places = [(x.ctypes.data, x.nbytes, 0) for x in xs]
        registered.append((agent.register_memory([(*at, "") for at in places], "DRAM"), xs))
        metadata, remote_places = pair.swap((agent.get_agent_metadata(), places))
        agent.add_remote_agent(metadata)
        for x, *ends in zip(xs, places, remote_places, strict=True):
            here, there = (agent.get_xfer_descs([end], "DRAM") for end in ends)
            writes[id(x)] = agent.initialize_xfer("WRITE", here, there, peer, b"!")

    def send(x: Any, _: int) -> None:
        write = writes[id(x)]
        state = agent.transfer(write)
        while state == "PROC":
            os.sched_yield()
            state = agent.check_xfer_state(write)
        if state != "DONE":
            raise RuntimeError(f"a NIXL write ended as {state}")

    def recv_into(*_: object) -> None:
        nonlocal arrived
        while not (arrived := arrived or len(agent.get_new_notifs().get(peer, ()))):
            os.sched_yield()
        arrived -= 1

    def close() -> None:
        nonlocal agent
        forget()
        agent = None
        os._exit(0)  # The libnl-route in NIXL's wheel crashes in its destructor at a normal exit.

    return pair.library(send=send, recv_into=recv_into, register=register, close=close)


JOIN: dict[str, Callable[[Path], Library]] = {
    "iceoryx2": iceoryx2,
    "nixl": nixl,
    "pyzmq": pyzmq,
    "ssl": python_ssl,
}
