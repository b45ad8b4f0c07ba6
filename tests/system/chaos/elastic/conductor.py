"""Runs one elastic job on three test hosts, through rounds of faults in an order that a seed sets.

In the first half of the rounds anybody may die. In the second the oldest member is spared, so that
whatever leaks adds up in it.
"""

import math
import random
import time
from collections import Counter
from multiprocessing.connection import Listener

from support.hosts import Network
from system.chaos.elastic.cast import Cast
from system.chaos.elastic.faults import FAULTS, HOSTS, SERVER_HOST, Faults

EACH_HOST = 2
USUAL_SIZE, LARGEST_SIZE = EACH_HOST * len(HOSTS), 7
EVENTS = (
    "generations",
    "regroups: unchanged",
    "regroups: too few",
    "regroups: left out",
    "failed steps",
    "collectives",
    "timely messages",
    "drained messages",
    "large drained messages",
    "timeouts",
    "interrupted calls",
    "visits",
    "answers",
)
SPARE_FAULTS = 20  # for what has not happened yet
# Small blocks come to lie all over the heap that large messages have stretched, and keep its pages
# resident. So the two counts of what is really in use are the sharper checks.
MEMORY_SLACK = 16 << 20
OBJECT_SLACK = 10_000
HEAP_SLACK = 5 << 19  # The native plans and the last 256 departures level off at about 2 MB.


class Conductor:
    def __init__(self, network, folder, listener, seed):
        self.random = random.Random(seed)
        self.cast = cast = Cast(network, folder, listener)
        self.faults = Faults(network, cast, self.random)
        self.struck = Counter()
        self.server = cast.start(SERVER_HOST)
        self.server.ask("listen", self.faults.server_address)
        cast.members += map(cast.start, self.random.sample([*HOSTS] * EACH_HOST, USUAL_SIZE))
        for rank, founder in enumerate(cast.members):
            founder.order(
                "found", rank, USUAL_SIZE, self.random.random(), self.faults.settings(founder)
            )
        for founder in cast.members:
            founder.answer()
        self.restore()

    def play_round(self):
        kinds = [*Counter(FAULTS).elements()]
        for kind in self.random.sample(kinds, len(kinds)):
            self.strike(kind)

    def make_up_for_misses(self):
        for _ in range(SPARE_FAULTS):
            for kind in FAULTS:
                if not self.struck[kind]:
                    self.strike(kind)

    def strike(self, kind):
        began = time.monotonic()
        print(f"{kind} among {[one.number for one in self.cast.ranked()]}", end="", flush=True)
        self.struck[kind] += getattr(self.faults, kind)() is not False
        self.restore()
        print(f": {time.monotonic() - began:.1f} s", flush=True)

    def restore(self):
        """Replace the dead, and thin out a job that has grown."""
        cast, faults = self.cast, self.faults
        for host in sorted({*HOSTS} - {one.host for one in cast.clients}):
            faults.start_client(host)
        faults.start_newcomers(faults.any_hosts(max(USUAL_SIZE - len(cast.members), 0)))
        cast.settle()
        while len(cast.members) > LARGEST_SIZE:
            cast.kill(cast.ranked()[-1])
            cast.settle()

    def measure(self, earlier):
        """What the keeper and the server hold, each time with the same peers and no traffic."""
        cast, keeper = self.cast, self.faults.keeper
        for host in HOSTS:
            here = [one for one in cast.ranked() if one.host == host]
            self.faults.start_newcomers([host] * (EACH_HOST - len(here)))
            cast.settle()
            for extra in here[EACH_HOST:]:
                cast.kill(extra)
                cast.settle()
        cast.kill(*cast.clients)
        keeper.ask("rest", True)
        cast.settle()
        self.server.ask("await_no_clients")
        lasting = {"Oldest member": keeper, "Server": self.server}
        for name, process in lasting.items():
            process.order("holdings", earlier[name][0] if earlier else None)
        holdings = {name: process.answer() for name, process in lasting.items()}
        keeper.ask("rest", False)
        self.restore()
        return holdings

    def never_happened(self):
        counts = self.struck + self.cast.ledger.totals
        return [kind for kind in (*FAULTS, *EVENTS) if not counts[kind]]

    def summary(self, seconds):
        kinds = ", ".join(f"{self.struck[kind]:,} {kind}" for kind in FAULTS)
        rows = {"Faults": f"{self.struck.total():,} in {seconds / 60:.1f} minutes: {kinds}"}
        return rows | {kind.capitalize(): f"{self.cast.ledger.totals[kind]:,}" for kind in EVENTS}


def run_elastic_chaos(folder, seed, faults):
    """Inflict about so many faults, in two rounds or more, and print a table."""
    began = time.monotonic()
    rounds_in_a_half = math.ceil(faults / sum(FAULTS.values()) / 2)
    with Network(len(HOSTS)) as network, Listener(str(folder / "conductor")) as listener:
        conductor = Conductor(network, folder, listener, seed)
        for _ in range(rounds_in_a_half):
            conductor.play_round()
        conductor.make_up_for_misses()
        conductor.faults.keeper = conductor.cast.ranked()[0]
        conductor.strike("add_newcomers")  # The keeper loads the code for that at first need.
        warm = conductor.measure(None)
        for _ in range(rounds_in_a_half):
            conductor.play_round()
        last = conductor.measure(warm)
    rows = conductor.summary(time.monotonic() - began)
    for name, (footprint, heap, objects) in last.items():
        growth = f"{(heap - warm[name][1]) / 1000:+.0f} KB from malloc"
        growth += f", {objects - warm[name][2]:+,} objects"
        rows[name] = f"from {warm[name][0]} to {footprint}; {growth}"
    print("| What | Result |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows.items()), sep="\n")
    assert not conductor.never_happened(), f"there were no {conductor.never_happened()}"
    for name, (footprint, heap, objects) in last.items():
        footprint.check_flat_since(warm[name][0], MEMORY_SLACK)
        assert heap <= warm[name][1] + HEAP_SLACK, f"{name}: {rows[name]}"
        assert objects <= warm[name][2] + OBJECT_SLACK, f"{name}: {rows[name]}"
