"""An echo server at rank 0 and a client at each other rank, in each library's thinnest way.

The rivals carry bare bytes, with no dtype or shape. `SERVICE_OVER_TCP` keeps all off shared memory
and Unix sockets.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite.libraries import Library

_OVER_TCP = "SERVICE_OVER_TCP" in os.environ


class _Ranks:
    """Sockets to rank 0, for barriers and for setting up. Nothing timed uses them."""

    def __init__(self, folder: Path) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        path = str(folder / "ranks")
        self._links = []
        if self.rank == 0:
            with Listener(path, backlog=self.size) as listener:
                self._links = [listener.accept() for _ in range(1, self.size)]
        while not self._links:
            with suppress(FileNotFoundError, ConnectionRefusedError):
                self._links = [Client(path)]
            time.sleep(0.01)

    def share(self, value: object = None) -> Any:
        """Rank 0's value, once all have come."""
        if self.rank > 0:
            self._links[0].send(None)
            return self._links[0].recv()
        for link in self._links:
            link.recv()
        for link in self._links:
            link.send(value)
        return value

    def library(self, owner: object, **calls: Any) -> Library:
        return Library(self.rank, self.size, owner, barrier=self.share, **calls)


def tensorwire(folder: Path) -> Library:
    import tensorwire as tw

    ranks = _Ranks(folder)
    if ranks.rank > 0:
        client = tw.connect(ranks.share())
        return ranks.library(client, ask=lambda x: client.sendrecv(x, 0, 0), close=client.close)
    server = tw.listen("tcp://127.0.0.1:0")
    ranks.share(server.address)

    def answer(count: int) -> None:
        for _ in range(count):
            x, status = server.recv_from()
            server.isend(x, status.source)

    return ranks.library(server, answer=answer, close=server.close)


def pyzmq(folder: Path) -> Library:
    import zmq

    ranks, context = _Ranks(folder), zmq.Context()
    socket = context.socket(zmq.DEALER if ranks.rank else zmq.ROUTER)
    if ranks.rank > 0:
        socket.connect(ranks.share())
    else:
        socket.bind("tcp://127.0.0.1:*" if _OVER_TCP else f"ipc://{folder}/pyzmq")
        ranks.share(socket.last_endpoint.decode())

    def ask(x: Any) -> Any:
        socket.send(x, copy=False)
        return np.frombuffer(socket.recv(copy=x.nbytes < zmq.COPY_THRESHOLD), x.dtype)

    def answer(count: int) -> None:
        for _ in range(count):
            socket.send(socket.recv(), zmq.SNDMORE)
            socket.send(socket.recv(copy=False), copy=False)

    return ranks.library(socket, ask=ask, answer=answer, close=lambda: context.destroy(linger=0))


def grpc(folder: Path) -> Library:
    """A unary call with no protobuf. The server's own threads answer."""
    import grpc

    ranks = _Ranks(folder)
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    if ranks.rank > 0:
        channel = grpc.insecure_channel(ranks.share(), options)
        call = channel.unary_unary("/Service/echo")
        ask = lambda x: np.frombuffer(call(x.tobytes()), x.dtype)  # noqa: E731
        return ranks.library(channel, ask=ask, close=channel.close)
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    handler = grpc.method_handlers_generic_handler("Service", {"echo": echo})
    server = grpc.server(ThreadPoolExecutor(os.cpu_count()), [handler], options=options)
    address = "127.0.0.1:0" if _OVER_TCP else f"unix:{folder}/grpc"
    port = server.add_insecure_port(address)
    server.start()
    ranks.share(f"ipv4:127.0.0.1:{port}" if _OVER_TCP else address)
    return ranks.library(server, answer=lambda count: None, close=lambda: server.stop(0).wait())


JOIN: dict[str, Callable[[Path], Library]] = {
    "tensorwire-service": tensorwire,
    "pyzmq-service": pyzmq,
    "grpc-service": grpc,
}
