"""Runs jobs of 4 to 8 ranks on three test hosts, and inflicts faults on them as a seed decides.

Loss is permanent, so each job takes a few faults and is then checked and replaced. Three workers
are never killed or cut off from each other. They are in every job and also in a lasting one, so
that whatever leaks adds up in them.
"""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from multiprocessing.connection import Listener

import numpy as np
from chaos.worker import LANES, nursery
from support.children import DEADLINE, wait_until
from support.hosts import SECRET, Network

HOST_OF = (0, 0, 1, 0, 1, 2, 2, 2)  # by slot
KEEPERS = (0, 1, 2)
FAULTS = {"stop": 6, "partition": 2, "kill": 2, "cut": 1}
MEMORY_SLACK = 6 << 20  # The 4.5 MiB of the lasting job's link become resident bit by bit.


class Remote:
    """The conductor's handle on a worker."""

    def __init__(self, pid, line):
        self.pid, self.line = pid, line

    def answer(self):
        if not self.line.poll(DEADLINE + 5):
            os.kill(self.pid, signal.SIGUSR1)  # It prints its stacks.
            assert self.line.poll(1), f"worker {self.pid} hangs"
        failure, result = self.line.recv()
        assert not failure, failure
        return result


class Conductor:
    def __init__(self, network, folder, listener, seed):
        self.network, self.listener = network, listener
        self.random = random.Random(seed)
        self.progress = np.memmap(folder / "progress", np.int64, "w+", shape=(len(HOST_OF), LANES))
        env = {
            "TENSORWIRE_SECRET": SECRET,
            "TENSORWIRE_HOST_TIMEOUT": 2 * DEADLINE,
            "MALLOC_ARENA_MAX": 1,  # malloc_trim leaves free memory in any further arena.
        }
        self.nurseries = [host.start(nursery, folder, env=env) for host in network.hosts]
        self.workers = {}
        self.members = []  # the slots of the job's ranks
        self.severed = set()  # pairs of slots, both ways round
        self.faults, self.totals = Counter(), Counter()
        self.join("lasting", KEEPERS)

    def tell(self, orders):
        """Give each slot its order, and return their answers."""
        for slot, (method, *args) in orders.items():
            self.workers[slot].line.send((method, args))
        return {slot: self.workers[slot].answer() for slot in orders}

    def join(self, name, slots):
        for slot in sorted({*slots} - {*self.workers}):
            self.nurseries[HOST_OF[slot]].tell(slot)
            self.workers[slot] = Remote(
                self.nurseries[HOST_OF[slot]].hear(), self.listener.accept()
            )
        settings = {
            "TENSORWIRE_BUDGET": self.random.choice(("0", "1MiB", "16MiB")),
            "TENSORWIRE_CROSS_MEMORY": self.random.choice(("on", "on", "off")),
        }
        self.tell({s: ("join", name, rank, len(slots), settings) for rank, s in enumerate(slots)})

    def run_job(self, faults, messages_per_fault):
        name = f"job{self.totals['jobs']}"
        others = range(len(KEEPERS), len(HOST_OF))
        self.members = [*KEEPERS, *self.random.sample(others, self.random.randint(1, len(others)))]
        self.random.shuffle(self.members)
        self.severed.clear()
        self.progress[:] = 0
        self.join(name, self.members)
        self.tell({slot: ("start", name, (0, 1), self.random.random()) for slot in self.members})
        self.tell({slot: ("start", "lasting", (2,), self.random.random()) for slot in KEEPERS})
        for number in range(1, faults + 1):
            self.await_messages(number * messages_per_fault)
            self.strike()
        reports = self.tell(dict.fromkeys(self.alive(), ("finish",)))
        self.check({slot: report[0] for slot, report in reports.items()}, self.members)
        self.check({slot: report[1] for slot, report in reports.items()}, self.members)
        self.check({slot: reports[slot][2] for slot in KEEPERS}, KEEPERS)
        self.tell(dict.fromkeys(self.alive(), ("close", name)))
        self.totals["jobs"] += 1

    def alive(self):
        return [slot for slot in self.members if slot in self.workers]

    def await_messages(self, count):
        def have_come():
            for slot in self.alive():
                assert not self.workers[slot].line.poll(), f"the worker in slot {slot} has failed"
            return self.progress.sum() >= count

        wait_until(have_come)

    def strike(self):
        while True:
            [fault] = self.random.choices([*FAULTS], [*FAULTS.values()])
            if getattr(self, fault)():
                self.faults[fault] += 1
                return

    def pause(self):
        time.sleep(self.random.choice((0.005, 0.03, 0.1)))

    # Each of these returns whether there was anything to strike.

    def stop(self):
        victim = self.workers[self.random.choice(self.alive())]
        os.kill(victim.pid, signal.SIGSTOP)
        self.pause()
        if self.random.random() < 0.25:
            self.strike()
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim.pid, signal.SIGCONT)
        return True

    def kill(self):
        mortals = [slot for slot in self.alive() if slot not in KEEPERS]
        if not mortals:
            return False
        victim = self.random.choice(mortals)
        worker = self.workers.pop(victim)
        os.kill(worker.pid, signal.SIGKILL)
        worker.line.close()
        self.sever([victim], self.members)
        return True

    def partition(self):
        hosts = self.random.sample(sorted({HOST_OF[slot] for slot in self.alive()}), 2)
        self.network.partition(*(self.network.hosts[host] for host in hosts))
        self.pause()
        self.network.heal()
        return True

    def cut(self):
        """Abort the connections between the host without keepers and another."""
        host = self.random.randrange(2)
        near, far = ([s for s in self.alive() if HOST_OF[s] == one] for one in (2, host))
        if not near or (near[0], far[0]) in self.severed:
            return False
        self.network.hosts[2].shell(f"ss --tcp --kill dst {self.network.hosts[host].address}")
        self.sever(near, far)
        return True

    def sever(self, these, those):
        self.severed |= {pair for a in these for b in those for pair in ((a, b), (b, a))}

    def check(self, reports, slots):
        for slot, report in reports.items():
            severed = {rank for rank, peer in enumerate(slots) if (slot, peer) in self.severed}
            assert report["lost"] <= severed, f"slot {slot} of {slots} lost a healthy rank"
            for rank, peer in enumerate(slots):
                if rank not in severed:
                    sent = reports[peer]["sent"].get(slots.index(slot))
                    assert report["received"].get(rank) == sent, f"from slot {peer} to {slot}"
            self.totals["messages"] += sum(count for count, _ in report["received"].values())
            self.totals.update(report["events"], losses=len(report["lost"]))

    def footprints(self, earlier):
        return self.tell({slot: ("footprint", earlier.get(slot)) for slot in KEEPERS})


def run_chaos(folder, seed, faults, messages, faults_per_job=10):
    """Inflict at least so many faults over at least so many messages, and return the counts."""
    with Network(3) as network, Listener(str(folder / "conductor")) as listener:
        conductor = Conductor(network, folder, listener, seed)
        warm = {}
        while conductor.faults.total() < faults or conductor.totals["messages"] < messages:
            conductor.run_job(faults_per_job, messages // faults)
            print(f"seed {seed}: {dict(conductor.faults)} {dict(conductor.totals)}", flush=True)
            if not warm and conductor.faults.total() >= faults / 10:
                warm = conductor.footprints(warm)
        for slot, footprint in conductor.footprints(warm).items():
            print(f"worker {slot}: from {warm[slot]} to {footprint}")
            footprint.check_flat_since(warm[slot], MEMORY_SLACK)
        return conductor.faults, conductor.totals
