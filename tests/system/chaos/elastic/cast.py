"""The processes on the test hosts: starting and killing them, and waiting on their reports."""

import contextlib
import itertools
import os
import queue
import signal
import threading
import time

from support.hosts import SECRET
from system.chaos.conductor import Remote
from system.chaos.elastic.ledger import Ledger
from system.chaos.elastic.reports import Tripped, Visited
from system.chaos.elastic.worker import ElasticWorker
from system.chaos.worker import nursery

HOST_TIMEOUT = 5
PATIENCE = 30  # The longest that the job may wait by design is 10 s, for a stopped newcomer.
_ENDED = "ended"


class Process(Remote):
    def __init__(self, pid, line, number, host):
        super().__init__(pid, line)
        self.number, self.host = number, host
        self.outcome = self.step = None  # the last that it reported
        self.has_tripped = False
        self.has_room = False  # for every message that may wait for it

    def __repr__(self):
        return f"process {self.number} (pid {self.pid}) on host {self.host}"


class Cast:
    def __init__(self, network, folder, listener):
        env = {
            "TENSORWIRE_SECRET": SECRET,
            "TENSORWIRE_HOST_TIMEOUT": HOST_TIMEOUT,
            "MALLOC_ARENA_MAX": 1,  # malloc_trim leaves free memory in any further arena.
        }
        self._nurseries = [
            host.start(nursery, folder, ElasticWorker, env=env) for host in network.hosts
        ]
        self._listener, self._numbers = listener, itertools.count()
        self._reports = queue.SimpleQueue()
        self._dying = set()  # whose last reports are still to be read
        self.members, self.clients = [], []  # the live ones; newcomers count as members
        self.ledger = Ledger()

    def start(self, host):
        self._nurseries[host].tell()
        pid = self._nurseries[host].hear()
        process = Process(pid, self._listener.accept(), next(self._numbers), host)
        reports = self._listener.accept()
        threading.Thread(target=self._read, args=(process, reports), daemon=True).start()
        return process

    def kill(self, *processes):
        for process in processes:
            os.kill(process.pid, signal.SIGKILL)
        for process in processes:
            self._note_death(process)

    def set_apart(self, *processes):
        self.ledger.gone.update(processes)
        self.ledger.apart.update(processes)

    def ranked(self):
        """The members by rank, as of the last `settle`."""
        return self.ledger.processes_of(self.members[0].step.generation)

    def settle(self):
        """Wait until the members, and they alone, have all made a step together. Then audit."""
        since = time.monotonic()

        def has_settled():
            wanted = {*self.members} - self.ledger.apart
            return not self._dying and all(
                one.step
                and one.step.began > since
                and {*self.ledger.processes_of(one.step.generation)} == wanted
                for one in wanted
            )

        self.wait_until(has_settled, "the job to go on with all its live members")
        if not self.ledger.apart.intersection(self.members):  # They may still report.
            self.ledger.audit(min(one.step.generation.number for one in self.members))

    def wait_until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                self._give_up(what)
            with contextlib.suppress(queue.Empty):
                self._note(*self._reports.get(timeout=0.01))

    def _give_up(self, what):
        for process in self.members:
            print(f"{process}: {process.outcome}, {process.step}", flush=True)
            os.kill(process.pid, signal.SIGUSR1)  # It prints its stacks.
            time.sleep(0.1)
        raise AssertionError(f"waited in vain for {what}")

    def _note(self, process, report):
        if report is _ENDED:
            assert process in self._dying, f"{process} has failed or crashed: see what it printed"
            self._dying.remove(process)
        elif isinstance(report, Tripped):
            process.has_tripped = True
            if report.signal == signal.SIGKILL:
                self._note_death(process)
        elif not isinstance(report, Visited):
            self.ledger.note(process, report)
        elif report.answers is None:
            assert process in self.ledger.apart, f"the client {process} lost the server"
        else:
            self.ledger.totals.update(visits=1, answers=report.answers)

    def _note_death(self, process):
        (self.members if process in self.members else self.clients).remove(process)
        self.ledger.gone.add(process)
        self._dying.add(process)
        process.line.close()

    def _read(self, process, reports):
        with reports, contextlib.suppress(EOFError, OSError):
            while True:
                self._reports.put((process, reports.recv()))
        self._reports.put((process, _ENDED))
