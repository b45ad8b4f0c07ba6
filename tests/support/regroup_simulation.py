"""One call of `regroup` on every rank, over wires that a seed schedules and a test breaks.

The agreement is the product's. Around it is a model of what the core does: the barrier, the notices
that a rank waits or has passed, and the loss of a link after the last that it carried.
"""

import itertools
import random
from collections import deque

from tensorwire._comm.regroup.agreement import Agreement, Expel, packed, unpacked


class Rank:
    def __init__(self, job, rank, applicants):
        self.job, self.rank, self.applicants = job, rank, applicants
        self.others = [peer for peer in range(job.size) if peer != rank]
        self.lost, self.waiting, self.passed = set(), set(), set()
        self.signals, self.inbox = {1: set(), 2: set()}, []
        self.is_expelled = self.has_passed = self.is_dead = self.is_idle = False
        self.outcome = None
        self.program = self._regroup()

    def hear(self, peer, kind, body):
        self.is_idle = False
        if kind == "signal":
            self.signals[body].add(peer)
        elif kind == "waits":
            self.waiting.add(peer)
            if self.has_passed:
                self.job.send(self.rank, peer, "passed")
        elif kind == "passed":
            self.passed.add(peer)
        elif kind == "message":
            self.inbox.append((peer, unpacked(body)))
        else:
            self.is_expelled |= kind == "expel"
            self.lost.add(peer)

    def _tell_all(self, kind, body=None):
        for peer in self.others:
            self.job.send(self.rank, peer, kind, body)
            yield

    def _barrier(self, number):
        yield from self._tell_all("signal", number)
        while missing := set(self.others) - self.signals[number]:
            if self.waiting or missing & self.lost:
                return False
            self.is_idle = True
            yield
        return True

    def _pass(self, tells_all):
        self.has_passed = True
        yield
        if tells_all or self.waiting or self.lost:
            yield from self._tell_all("passed")
        return "unchanged"

    def _regroup(self):
        job = self.job
        if not (self.lost or self.waiting or self.applicants) and (yield from self._barrier(1)):
            yield
            all_know = job.shares_memory or job.size <= 2 or (yield from self._barrier(2))
            return (yield from self._pass(not all_know))
        yield from self._tell_all("waits")
        ours = Agreement(self.rank, job.size, job.min_size, lambda: self.applicants)
        while not self.is_expelled:
            lost, passed = {*self.lost}, {*self.passed}
            if job.shares_memory:
                passed.update(peer for peer in self.others if job.ranks[peer].has_passed)
            all_have_called = (lost | self.waiting).issuperset(self.others)
            messages, self.inbox = self.inbox, []
            effects = ours.step(messages, lost, passed, all_have_called)
            self.is_idle = not (effects or ours.outcome)
            for effect in effects:
                yield
                if isinstance(effect, Expel):
                    job.hang_up(self.rank, effect.member, "expel")
                else:
                    job.send(self.rank, effect.to, "message", packed(effect.message))
            if ours.outcome == "unchanged":
                return (yield from self._pass(True))
            if ours.outcome:
                return ours.outcome
            yield
        return "left out"


class Job:
    def __init__(self, seed, size, *, shares_memory=False, min_size=1, applicants=None):
        self.size, self.shares_memory, self.min_size = size, shares_memory, min_size
        self.dice = random.Random(seed)
        self.wires = {pair: deque() for pair in itertools.permutations(range(size), 2)}
        self.ended = set()  # The wires that take nothing more.
        self.ranks = [Rank(self, rank, (applicants or {}).get(rank, ())) for rank in range(size)]
        # Some ranks and wires are much slower than others.
        self._weights = {one: self.dice.choice((1, 1, 20)) for one in (*self.ranks, *self.wires)}
        self.steps = 0

    def send(self, source, target, kind, body=None):
        if (source, target) not in self.ended and target not in self.ranks[source].lost:
            self.wires[source, target].append((kind, body))

    def hang_up(self, source, target, kind="end"):
        self.send(source, target, kind)
        self.ranks[source].lost.add(target)
        self.ended.update([(source, target), (target, source)])
        self.wires[target, source].clear()

    def kill(self, rank):
        self.ranks[rank].is_dead = True
        for peer in self.ranks[rank].others:
            self.hang_up(rank, peer)

    def cut(self, one, other):
        """What was under way may or may not arrive."""
        for pair in (one, other), (other, one):
            if pair not in self.ended:
                wire = self.wires[pair]
                for _ in range(self.dice.randint(0, len(wire))):
                    wire.pop()
                wire.append(("end", None))
                self.ended.add(pair)

    def run(self, faults=()):
        """`faults` has pairs of a step's number and a function of the job."""
        faults = sorted(faults, key=lambda fault: fault[0], reverse=True)
        while True:
            ready = [pair for pair, wire in self.wires.items() if wire]
            ready += [one for one in self.ranks if not (one.is_dead or one.outcome or one.is_idle)]
            if faults and (faults[-1][0] <= self.steps or not ready):
                faults.pop()[1](self)
            elif ready:
                self._step(*self.dice.choices(ready, [self._weights[one] for one in ready]))
            else:
                return self

    def _step(self, chosen):
        self.steps += 1
        assert self.steps < 100_000, "it never ends"
        if isinstance(chosen, tuple):
            self.ranks[chosen[1]].hear(chosen[0], *self.wires[chosen].popleft())
            return
        try:
            next(chosen.program)
        except StopIteration as end:
            chosen.outcome = end.value
            if end.value == "left out":
                for peer in chosen.others:
                    self.hang_up(chosen.rank, peer)
