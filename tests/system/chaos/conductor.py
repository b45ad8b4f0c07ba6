"""Runs jobs of 4 to 8 ranks on three test hosts, and inflicts faults on them as a seed decides.

Loss is permanent, so each job takes some faults and is then checked and replaced. Three workers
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
from support.children import DEADLINE, wait_until
from support.hosts import SECRET, Network
from system.chaos.collectives import check_rounds
from system.chaos.worker import WORKS, nursery

HOST_OF = (0, 0, 1, 0, 1, 2, 2, 2)  # by slot
KEEPERS = (0, 1, 2)
FAULTS = {"stop": 5, "interrupt": 4, "shortage": 4, "partition": 2, "kill": 2, "cut": 1}
EVENTS = (
    "messages",
    "timeouts",
    "cancels",
    "awaited messages",
    "cancelled awaits",
    "channel values",
    "collectives",
    "failed collectives",
    "disagreements told",
    "parameter updates",
    "parameter reads",
    "interrupted calls",
    "memory errors",
    "losses",
)
FAULTS_IN_A_JOB = 25
SPARE_JOBS = 20  # for what has not happened yet
MEMORY_SLACK = 6 << 20


class Remote:
    """The conductor's handle on a worker."""

    def __init__(self, pid, line):
        self.pid, self.line = pid, line

    def answer(self):
        if not self.line.poll(DEADLINE + 5):
            os.kill(self.pid, signal.SIGUSR1)  # It prints its stacks.
            assert self.line.poll(1), f"worker {self.pid} hangs"
        try:
            failure, result = self.line.recv()
        except (EOFError, ConnectionError):
            failure = f"worker {self.pid} has failed or crashed: see what it printed"
        assert not failure, failure
        return result

    def ask(self, method, *args):
        self.order(method, *args)
        return self.answer()

    def order(self, method, *args):
        with contextlib.suppress(ConnectionError):  # `answer` says so.
            self.line.send((method, args))


def numbers_in(parties, book, peer):
    parts = [np.array(getattr(books, book)[peer], np.uint32) for books in parties]
    return np.sort(np.concatenate(parts))


class Conductor:
    def __init__(self, network, folder, listener, seed):
        self.network, self.listener = network, listener
        self.random = random.Random(seed)
        env = {
            "TENSORWIRE_SECRET": SECRET,
            "TENSORWIRE_HOST_TIMEOUT": 2 * DEADLINE,
            "MALLOC_ARENA_MAX": 1,  # malloc_trim leaves free memory in any further arena.
        }
        self.nurseries = [host.start(nursery, folder, env=env) for host in network.hosts]
        self.workers = {}
        self.members = []  # the slots of the job's ranks
        self.stopped = set()
        self.severed = set()  # pairs of slots, both ways round
        self.faults, self.totals = Counter(), Counter()
        self.join("lasting", KEEPERS)

    def tell(self, orders):
        """Give each slot its order, and return their answers."""
        for slot, order in orders.items():
            self.workers[slot].order(*order)
        return {slot: self.workers[slot].answer() for slot in orders}

    def tell_all(self, *order):
        return self.tell(dict.fromkeys(self.alive(), order))

    def join(self, name, slots):
        for slot in sorted({*slots} - {*self.workers}):
            self.nurseries[HOST_OF[slot]].tell()
            self.workers[slot] = Remote(
                self.nurseries[HOST_OF[slot]].hear(), self.listener.accept()
            )
        settings = {
            "TENSORWIRE_BUDGET": self.random.choice(("0", "1MiB", "16MiB")),
            "TENSORWIRE_CROSS_MEMORY": self.random.choice(("on", "on", "off")),
        }
        self.tell({s: ("join", name, rank, len(slots), settings) for rank, s in enumerate(slots)})

    def run_job(self, messages_per_fault):
        name = f"job{self.totals['jobs']}"
        others = range(len(KEEPERS), len(HOST_OF))
        self.members = [*KEEPERS, *self.random.sample(others, self.random.randint(1, len(others)))]
        self.random.shuffle(self.members)
        self.severed.clear()
        self.join(name, self.members)
        keepers = [self.members.index(slot) for slot in KEEPERS]
        self.tell_all("prepare", name, [*WORKS], self.random.random(), keepers)
        lasting = ("prepare", "lasting", ["traffic"], self.random.random(), KEEPERS)
        self.tell(dict.fromkeys(KEEPERS, lasting))
        self.tell({slot: ("start", self.random.random()) for slot in self.members})
        struck = self.faults.total()
        while (number := self.faults.total() - struck) < FAULTS_IN_A_JOB:
            self.await_messages((number + 1) * messages_per_fault)
            self.strike()
        reports = self.tell_all("finish")
        for work in WORKS:
            self.check(work, {slot: one[name, work] for slot, one in reports.items()}, self.members)
        self.check("traffic", {s: reports[s]["lasting", "traffic"] for s in KEEPERS}, KEEPERS)
        self.tell_all("close", name)
        self.totals["jobs"] += 1

    def alive(self):
        return [slot for slot in self.members if slot in self.workers]

    def running(self):
        return [slot for slot in self.alive() if slot not in self.stopped]

    def await_messages(self, count):
        wait_until(lambda: sum(self.tell_all("messages").values()) >= count)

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
        if len(self.running()) < 2:
            return False
        slot = self.random.choice(self.running())
        victim = self.workers[slot]
        os.kill(victim.pid, signal.SIGSTOP)
        self.stopped.add(slot)
        self.pause()
        if self.random.random() < 0.25:
            self.strike()
        self.stopped.remove(slot)
        if slot in self.workers:
            os.kill(victim.pid, signal.SIGCONT)
        return True

    def interrupt(self):
        """A few signals, which count only if one of them raised in a call."""
        victim = self.workers[self.random.choice(self.running())]
        before = victim.ask("interrupts")
        for _ in range(5):
            os.kill(victim.pid, signal.SIGINT)
            time.sleep(0.003)
        return victim.ask("interrupts") > before

    def shortage(self):
        victim = self.workers[self.random.choice(self.running())]
        return victim.ask("run_short", self.random.random())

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
        with self.network.kept_apart(*(self.network.hosts[host] for host in hosts)):
            self.pause()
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

    def check(self, work, reports, slots):
        """`reports` has the books of each surviving slot's parties."""

        def are_severed(one, other):
            return (slots[one], slots[other]) in self.severed

        by_rank = {slots.index(slot): parties for slot, parties in reports.items()}
        for rank, parties in by_rank.items():
            where = f"{work} at rank {rank} of slots {slots}"
            lost = {peer for books in parties for peer in books.blamed}
            assert all(are_severed(rank, peer) for peer in lost), f"{where} lost {lost}"
            self.totals["losses"] += len(lost)
            for books in parties:
                self.totals.update(books.events, messages=sum(map(len, books.received.values())))
            for peer in (peer for peer in by_rank if not are_severed(rank, peer)):
                received = numbers_in(parties, "received", peer)
                sure = received[~np.isin(received, numbers_in(by_rank[peer], "doubtful", rank))]
                sent = numbers_in(by_rank[peer], "sent", rank)
                assert np.array_equal(sure, sent), (
                    f"{where}, from rank {peer}: {len(sure)} of {len(sent)} came; lost"
                    f" {np.setdiff1d(sent, sure)}, never sent {np.setdiff1d(sure, sent)}"
                )
        check_rounds({rank: parties[0] for rank, parties in by_rank.items()}, are_severed)

    def never_happened(self):
        return [kind for kind in (*FAULTS, *EVENTS) if not (self.faults + self.totals)[kind]]

    def footprints(self, earlier):
        return self.tell({slot: ("footprint", earlier.get(slot)) for slot in KEEPERS})

    def summary(self, seconds):
        faults = ", ".join(f"{self.faults[kind]:,} {kind}s" for kind in FAULTS)
        span = f"in {self.totals['jobs']:,} jobs and {seconds / 60:.1f} minutes"
        rows = {"Faults": f"{self.faults.total():,} {span}: {faults}"}
        return rows | {kind.capitalize(): f"{self.totals[kind]:,}" for kind in EVENTS}


def run_chaos(folder, seed, faults, messages):
    """Inflict at least so many faults over at least so many messages, and print a table."""
    began = time.monotonic()
    with Network(3) as network, Listener(str(folder / "conductor")) as listener:
        conductor = Conductor(network, folder, listener, seed)
        warm = {}
        while conductor.faults.total() < faults or conductor.totals["messages"] < messages:
            conductor.run_job(messages // faults)
            done = f"{conductor.faults.total()} faults, {conductor.totals['messages']} messages"
            print(f"seed {seed}, {time.monotonic() - began:.0f} s: {done}", flush=True)
            if not warm and conductor.faults.total() >= faults / 10:
                warm = conductor.footprints(warm)
        for _ in range(SPARE_JOBS):
            if conductor.never_happened():
                conductor.run_job(messages // faults)
        footprints = conductor.footprints(warm)
    rows = conductor.summary(time.monotonic() - began)
    rows |= {f"Lasting process {s}": f"from {warm[s]} to {footprints[s]}" for s in KEEPERS}
    print("| What | Result |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows.items()), sep="\n")
    assert not conductor.never_happened(), f"there were no {conductor.never_happened()}"
    for slot, footprint in footprints.items():
        footprint.check_flat_since(warm[slot], MEMORY_SLACK)
