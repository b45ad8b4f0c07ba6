"""A process that takes part in one job after another, as the conductor tells it to."""

import ctypes
import faulthandler
import functools
import gc
import os
import queue
import random
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Client

import numpy as np
from support.children import DEADLINE, hear, tell, wait_until
from support.footprint import Footprint
from system.chaos.awaiting import awaiting
from system.chaos.channels import channels
from system.chaos.collectives import collectives
from system.chaos.counters import counters
from system.chaos.shortage import shortage
from system.chaos.traffic import traffic

import tensorwire as tw
from tensorwire import _core

WORKS = {work.__name__: work for work in (traffic, awaiting, channels, collectives, counters)}
_PR_SET_PDEATHSIG = 1


def nursery(folder, kind=None):
    """Fork a worker at each word from the test, which spares each the imports."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        hear()
        if pid := os.fork():
            tell(pid)
            continue
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1)
            (kind or Worker)(folder).serve()
        finally:
            os._exit(1)


def empty_caches():
    """Those of plans are bounded, but take far longer to fill than the test runs."""
    kind = type(functools.cache(int))
    for cache in [one for one in gc.get_objects() if type(one) is kind]:
        if cache.__module__.startswith("tensorwire") and cache.cache_info().maxsize:
            cache.cache_clear()


class Worker:
    """One thread takes orders. Signals raise only in the main thread, so a party runs there."""

    def __init__(self, folder):
        self._folder = folder
        self._line = Client(str(folder / "conductor"))
        self._comms = {}
        self._parties = {}  # by job and work
        self._for_main_thread = queue.SimpleQueue()
        self._ended = threading.Semaphore(0)
        self._in_main_thread = None
        self._interrupts = 0

    def serve(self):
        sys.setswitchinterval(0.001)
        signal.signal(signal.SIGINT, self._interrupt)
        threading.Thread(target=self._take_orders).start()
        while True:
            self._play(self._for_main_thread.get())

    def join(self, name, rank, size, settings):
        os.environ.update(settings)
        store = f"file://{self._folder}/store"
        self._comms[name] = tw.init(rank, size, store, name=name, timeout=DEADLINE)

    def prepare(self, name, works, seed, keepers):
        """All the ranks get one seed, and only collectives need it to be the same."""
        comm = self._comms[name]
        for work in works:
            own_seed = seed if work == "collectives" else f"{seed} {comm.rank}"
            self._parties[name, work] = WORKS[work](comm, own_seed, keepers)

    def start(self, seed):
        parties = self._all_parties()
        chosen = random.Random(seed).choice([one for one in parties if one.can_be_interrupted])
        self._in_main_thread, chosen.in_main_thread = chosen, True
        for party in parties:
            if party is chosen:
                self._for_main_thread.put(party)
            else:
                threading.Thread(target=self._play, args=[party]).start()

    def messages(self):
        received = (party.books.received.copy() for party in self._all_parties())
        return sum(len(numbers) for by_peer in received for numbers in by_peer.values())

    def interrupts(self):
        return self._interrupts

    def run_short(self, seed):
        """Have shortages until a call fails for one, or a few. Returns whether one did."""
        parties, dice = self._all_parties(), random.Random(seed)

        def errors():
            return sum(party.books.events["memory errors"] for party in parties)

        before = errors()
        for _ in range(5):
            shortage.inflict(parties, dice)
            time.sleep(0.003)
            if errors() > before:
                return True
        return False

    def finish(self):
        for party in self._all_parties():
            party.stopping = True
        for _ in self._all_parties():
            self._ended.acquire()  # The conductor has the deadline.
        return {key: [one.books for one in parties] for key, parties in self._parties.items()}

    def close(self, name):
        for party in self._all_parties():
            party.close()
        self._parties.clear()
        self._in_main_thread = None
        self._comms.pop(name).close()

    def footprint(self, earlier):
        empty_caches()
        wait_until(lambda: _core.recycled_bytes() == 0)
        return Footprint.measure(earlier)

    def _all_parties(self):
        return [party for parties in self._parties.values() for party in parties]

    def _take_orders(self):
        try:
            while True:
                method, args = self._line.recv()
                try:
                    self._line.send((None, getattr(self, method)(*args)))
                except Exception:
                    self._line.send((traceback.format_exc(), None))
        finally:
            os._exit(1)

    def _play(self, party):
        try:
            # Glibc aborts if a thread first needs a library's thread-local storage in a shortage.
            tw.wait_all([])
            repr(np.ones(1 << 17) * 2 + 1)
            party.run()
        except BaseException:  # The others would wait for it until the deadline.
            traceback.print_exc()
            os._exit(1)
        self._ended.release()
        party.exposed = True

    def _interrupt(self, number, frame):
        party = self._in_main_thread
        if party and party.armed:
            party.armed = False
            self._interrupts += 1
            raise KeyboardInterrupt
