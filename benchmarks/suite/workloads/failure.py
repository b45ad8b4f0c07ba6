"""How soon a peer's death is reported. The victim is forked, since a launcher would end the job."""

import contextlib
import mmap
import multiprocessing
import os
import random
import signal
import struct
import tempfile
import time
from typing import Any

import numpy as np

import tensorwire as tw
from benchmarks.suite.trial import Trial, require


def _be_victim(store: str, transport: Any, resident_bytes: int, stamp: mmap.mmap) -> None:
    comm = tw.init(1, 2, store, transport=transport)
    ballast = np.ones(resident_bytes, np.uint8)
    comm.send(ballast.size, 0)
    time.sleep(random.uniform(0.01, 0.06))
    struct.pack_into("d", stamp, 0, time.monotonic())
    os.kill(os.getpid(), signal.SIGKILL)


def _stay_busy(comm: tw.Communicator) -> None:
    """Other traffic never lets this rank sleep."""
    request = comm.irecv(1)
    while True:
        message = comm.irecv(0)
        comm.send(None, 0)
        if tw.wait_any([request, message]) is request:
            request.wait()


def killed_rank(trial: Trial, transport: Any, survivor: str) -> float:
    """From killing a rank that holds `size` bytes until a `"blocked"` or `"busy"` one knows."""
    with tempfile.TemporaryDirectory() as folder, mmap.mmap(-1, 8) as stamp:
        store = f"file://{folder}"
        arguments = (store, transport, trial.size, stamp)
        victim = multiprocessing.get_context("fork").Process(target=_be_victim, args=arguments)
        victim.start()
        with tw.init(0, 2, store, transport=transport) as comm:
            require(comm.recv(1) == trial.size)
            with contextlib.suppress(tw.PeerLostError):
                _stay_busy(comm) if survivor == "busy" else comm.recv(1)
            reported = time.monotonic()
        victim.join()
        return reported - float(struct.unpack_from("d", stamp)[0])
