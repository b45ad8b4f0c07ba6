"""A process that is a member, the server or a client, as the conductor tells it to be."""

import os
import sys
import threading
from multiprocessing.connection import Client

import psutil
from support.children import DEADLINE, wait_until
from support.footprint import Footprint, heap_in_use
from system.chaos.elastic import service, tripwires
from system.chaos.elastic.member import Member
from system.chaos.worker import Worker

import tensorwire as tw


class ElasticWorker(Worker):
    def __init__(self, folder):
        super().__init__(folder)
        self._reports, self._reporting = Client(str(folder / "conductor")), threading.Lock()
        self._store = f"file://{folder}/store"

    def found(self, rank, size, seed, settings):
        os.environ.update(settings)
        comm = tw.init(rank, size, self._store, elastic=True, timeout=DEADLINE)
        self._begin(Member(comm, True, seed, self._report))

    def apply(self, seed, settings):
        os.environ.update(settings)
        self._begin(Member(tw.join(self._store, timeout=DEADLINE), False, seed, self._report))

    def listen(self, address):
        self._begin(service.Server(address))

    def visit(self, address, seed):
        self._begin(service.Client(address, seed, self._report))

    def arm(self, point, passes, signal):
        tripwires.arm(point, passes, signal, self._report)

    def has_applied(self):
        return self._in_main_thread.has_applied()

    def rest(self, is_resting):
        self._in_main_thread.is_resting = is_resting

    def await_no_clients(self):
        wait_until(lambda: not self._in_main_thread.comm.peers)

    def connections(self):
        """Both ends of each, as `ss` names them."""
        found = psutil.Process().net_connections("tcp")
        return {tuple("{}:{}".format(*end) for end in (c.laddr, c.raddr)) for c in found if c.raddr}

    def holdings(self, earlier):
        # A door has a file of the store open for a moment now and then, and a regroup has a thread.
        samples = [self.footprint(earlier) for _ in range(5)]
        return Footprint(*map(min, *samples)), heap_in_use(), sys.getallocatedblocks()

    def _begin(self, party):
        self._in_main_thread = party
        self._for_main_thread.put(party)

    def _report(self, report):
        with self._reporting:
            self._reports.send(report)
