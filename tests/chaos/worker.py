"""A process that takes part in one job after another, as the conductor tells it to."""

import ctypes
import faulthandler
import os
import signal
import traceback
from multiprocessing.connection import Client

import numpy as np
from chaos.traffic import Traffic
from support.children import DEADLINE, hear, tell, wait_until
from support.footprint import Footprint

import tensorwire as tw
from tensorwire import _core

LANES = 3  # Two in the job of the moment, and one in the lasting job.
_PR_SET_PDEATHSIG = 1


def nursery(folder):
    """Fork a worker at each word from the test, which spares each the imports."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        slot = hear()
        if pid := os.fork():
            tell(pid)
            continue
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1)
            Worker(folder, slot).serve()
        finally:
            os._exit(1)


class Worker:
    def __init__(self, folder, slot):
        self._folder = folder
        self._line = Client(str(folder / "conductor"))
        self._progress = np.memmap(folder / "progress", np.int64).reshape(-1, LANES)[slot]
        self._comms = {}
        self._lanes = {}

    def serve(self):
        while True:
            method, args = self._line.recv()
            try:
                self._line.send((None, getattr(self, method)(*args)))
            except Exception:
                self._line.send((traceback.format_exc(), None))

    def join(self, name, rank, size, settings):
        os.environ.update(settings)
        store = f"file://{self._folder}/store"
        self._comms[name] = tw.init(rank, size, store, name=name, timeout=DEADLINE)

    def start(self, name, lanes, seed):
        for lane in lanes:

            def on_progress(count, lane=lane):
                self._progress[lane] = count

            self._lanes[lane] = Traffic(self._comms[name], f"{seed} {lane}", on_progress)
            for thread in self._lanes[lane].threads:
                thread.add_done_callback(self._die_if_failed)

    def finish(self):
        for traffic in self._lanes.values():
            traffic.stop()
        return {lane: traffic.report() for lane, traffic in self._lanes.items()}

    def close(self, name):
        while self._lanes:
            self._lanes.popitem()[1].group.close()
        self._comms.pop(name).close()

    def footprint(self, earlier):
        wait_until(lambda: _core.recycled_bytes() == 0)
        return Footprint.measure(earlier)

    @staticmethod
    def _die_if_failed(thread):
        """The others would wait for the thread until the deadline."""
        if error := thread.exception():
            traceback.print_exception(error)
            os._exit(1)
