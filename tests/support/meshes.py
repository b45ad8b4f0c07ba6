"""Joins whose ranks are threads, checked on the sockets that the rendezvous hands to the core."""

import contextlib
import socket
import threading
from concurrent.futures import Future

import psutil
from support.children import DEADLINE

from tensorwire._bootstrap.joining import join


def in_thread(function, *args, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def join_and_greet(rank, size, store, *, name="default", timeout=DEADLINE, transport="auto"):
    """Join, check that each socket leads to its rank and is clean, and describe the mesh."""
    mesh = join(rank, size, store, name=name, timeout=timeout, transport=transport)
    with contextlib.closing(mesh):
        assert sorted([*mesh.sockets, mesh.rank]) == list(range(mesh.size))
        for sock in mesh.sockets.values():
            sock.settimeout(DEADLINE)
            sock.sendall(f"{mesh.rank:04}{mesh.job}".encode())
        for peer, sock in mesh.sockets.items():
            assert sock.recv(100) == f"{peer:04}{mesh.job}".encode()
        unix = {peer for peer, sock in mesh.sockets.items() if sock.family == socket.AF_UNIX}
        return {"rank": mesh.rank, "size": mesh.size, "job": mesh.job, "unix": unix}


def start(rank, size, store, **options):
    return in_thread(join_and_greet, rank, size, store, **options)


def finish(futures):
    return [future.result(DEADLINE) for future in futures]


def meet(size, store, **options):
    return finish([start(rank, size, store, **options) for rank in range(size)])


def listening(pid=None):
    """The TCP addresses that a process listens on."""
    connections = psutil.Process(pid).net_connections("tcp")
    return sorted(tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN)
