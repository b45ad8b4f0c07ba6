"""What ranks do to show that a job works. As a script, it prints each rank's report."""

import json
import os
import socket

import numpy as np
import psutil

import tensorwire as tw


def exchange(comm, count=50_000):
    """Swap a small and a large checked message with every rank, and say which transports did it."""

    def message(source, target, length):
        return np.arange(length) * (source + 1) + target

    peers = range(comm.size)
    sends = [comm.isend(message(comm.rank, p, n), p) for p in peers for n in (3, count)]
    for peer in peers:
        for length in (3, count):
            assert np.array_equal(comm.recv(peer), message(peer, comm.rank, length))
    tw.wait_all(sends)
    return [comm.transport(peer) for peer in peers]


def join_and_exchange(count=50_000, **options):
    with tw.init(**{"timeout": 80} | options) as comm:
        return exchange(comm, count)


def transports_for(placement):
    """What each rank should report, given the host of each."""
    return [
        [
            "self" if r == p else "shm" if here == there else "tcp"
            for p, there in enumerate(placement)
        ]
        for r, here in enumerate(placement)
    ]


if __name__ == "__main__":
    join_and_exchange()  # A second join finds the first one's entries.
    transports = join_and_exchange()
    if secret := os.environ.get("TENSORWIRE_SECRET"):
        assert not any(
            secret in " ".join(parent.cmdline()) for parent in psutil.Process().parents()
        )
    report = {"rank": transports.index("self"), "host": socket.gethostname(), "via": transports}
    os.write(1, f"report {json.dumps(report)}\n".encode())
