"""How long after SIGKILL a peer gets `tw.PeerLostError`: python -m benchmarks.killed_rank"""

import argparse
import contextlib
import itertools
import mmap
import multiprocessing
import os
import random
import signal
import statistics
import struct
import tempfile
import time
from typing import Literal

import numpy as np

import tensorwire as tw

Transport = Literal["auto", "tcp"]
TRANSPORTS: tuple[Transport, ...] = ("auto", "tcp")


def be_victim(store: str, transport: Transport, resident_bytes: int, stamp: mmap.mmap) -> None:
    comm = tw.init(1, 2, store, transport=transport)
    ballast = np.ones(resident_bytes, np.uint8)
    comm.send(ballast.size, 0)
    time.sleep(random.uniform(0.01, 0.06))
    struct.pack_into("d", stamp, 0, time.monotonic())
    os.kill(os.getpid(), signal.SIGKILL)


def blocked(comm: tw.Communicator) -> None:
    comm.recv(1)


def busy(comm: tw.Communicator) -> None:
    """Other traffic never lets this rank sleep."""
    request = comm.irecv(1)
    while True:
        message = comm.irecv(0)
        comm.send(None, 0)
        if tw.wait_any([request, message]) is request:
            request.wait()


def delay(transport: Transport, survivor: str, resident_bytes: int) -> float:
    with tempfile.TemporaryDirectory() as folder, mmap.mmap(-1, 8) as stamp:
        store = f"file://{folder}"
        arguments = (store, transport, resident_bytes, stamp)
        victim = multiprocessing.get_context("fork").Process(target=be_victim, args=arguments)
        victim.start()
        with tw.init(0, 2, store, transport=transport) as comm:
            comm.recv(1)
            with contextlib.suppress(tw.PeerLostError):
                SURVIVORS[survivor](comm)
            reported = time.monotonic()
        victim.join()
        return reported - float(struct.unpack_from("d", stamp)[0])


SURVIVORS = {"blocked": blocked, "busy": busy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="for each row")
    parser.add_argument("--resident-mib", type=int, default=0, help="what the victim holds")
    options = parser.parse_args()
    print("transport  survivor  median ms  worst ms")
    for transport, survivor in itertools.product(TRANSPORTS, SURVIVORS):
        resident_bytes = options.resident_mib << 20
        times = [1e3 * delay(transport, survivor, resident_bytes) for _ in range(options.kills)]
        print(f"{transport:9}  {survivor:8}  {statistics.median(times):9.1f}  {max(times):8.1f}")


if __name__ == "__main__":
    main()
