"""The documented loop of an elastic job, with every result checked and reported."""

import itertools
import random
import time
from collections import Counter

import numpy as np
from support.children import DEADLINE
from system.chaos import collectives
from system.chaos.collectives import NOISE, SHIFTS
from system.chaos.elastic import tripwires
from system.chaos.elastic.mail import Mail
from system.chaos.elastic.reports import (
    LEFT_OUT,
    TOO_FEW,
    UNCHANGED,
    Drained,
    Failed,
    Interrupted,
    Regrouped,
    Stepped,
    View,
    majority_of,
)

import tensorwire as tw

REGROUP_TIMEOUTS = (0.001, 0.05, *[DEADLINE] * 8)


def weights_at(step):
    return NOISE[step % SHIFTS :][:50_000]


def gradients_at(step, rank):
    return NOISE[step % SHIFTS + rank :][:1000].copy()


class Member(collectives.Member):
    def __init__(self, comm, is_founder, seed, report):
        super().__init__(comm, seed, keepers=())
        self._report = report
        self._view = self._mail = None
        self._state = {"step": 0, "weights": weights_at(0)}
        self._calls, self._numbers = 0, itertools.count(1)
        self.is_resting = False
        """It then leaves nothing in flight that would blur a measurement."""
        if is_founder:
            report(Regrouped(None, 0, view := View.of(comm)))
            self._move_to(comm, view)

    def run(self):
        while True:
            began, outcome = time.monotonic(), self._regroup()
            if outcome == LEFT_OUT:
                return
            if outcome == TOO_FEW:
                self.nap(0.1)  # Newcomers may make up the number.
            else:
                self._step(began, is_new=outcome != UNCHANGED)

    def has_applied(self):
        applicant = self._comm._world.standing._applicant
        return bool(applicant) and "has its application" in applicant.holdup()

    def _regroup(self):
        comm, results = self._comm, []
        try:
            while not results:
                timeout = self.random.choice(REGROUP_TIMEOUTS)
                results = self.attempt(comm.regroup, majority_of(comm.size), timeout=timeout)
                assert self.failure is not tw.PeerLostError, "regroup() itself lost a peer"
                if self.failure is KeyboardInterrupt and self._view:
                    self._report(Interrupted(self._view.generation))
            outcome = UNCHANGED if results[0] is comm else View.of(results[0])
        except tw.Error as error:
            if "needs min_size" in str(error):
                outcome = TOO_FEW
            elif "went on without rank" in str(error) or "could link with it" in str(error):
                outcome = LEFT_OUT
            else:
                raise
            assert comm.closed == ("went on without rank" in str(error))
        self._report(Regrouped(self._view, self._calls, outcome))
        self._calls += 1
        if isinstance(outcome, View):
            tripwires.touch("returned")
            self._move_to(results[0], outcome)
        return outcome

    def _move_to(self, comm, view):
        if self._mail:
            books = self._mail.drain()
            books.events += self.books.events
            self.books.events = Counter()
            self._report(Drained(self._view, books))
        self._comm, self._view, self._calls = comm, view, 0
        self._mail = Mail(self, comm, self._numbers)

    def _step(self, began, is_new):
        comm, generation = self._comm, self._view.generation
        shared = random.Random(f"{generation.number} {self._calls}")
        ranks = shared.sample(range(comm.size), shared.randint(min(2, comm.size), comm.size))
        # It is made first and always closed: a member whose step fails with no rank lost would
        # leave the others waiting for it there.
        group = comm.group(ranks, f"step {self._calls}") if comm.rank in ranks else None
        try:
            went_well = (not is_new or self._take_state()) and self._train()
            if went_well and not self._state.get("rests"):
                self._mail.send_some()
                went_well = self._call(comm, shared) and (not group or self._call(group, shared))
            failure = self.failure
        except tw.Error as error:
            if type(error) not in (tw.Error, tw.MismatchError):  # After another's mishap.
                raise
            went_well, failure = False, error
        if group:
            group.close()
        if went_well:
            self._report(Stepped(generation, began))
            if self.random.random() < 0.5:
                self._mail.receive_some()
            self.nap(0.01)
        else:
            is_mishap = failure in (tw.TimeoutError, KeyboardInterrupt)
            self._report(Failed(generation, is_mishap, repr(failure)))

    def _take_state(self):
        for state in (results := self.attempt(self._comm.broadcast, self._state)):
            assert np.array_equal(state["weights"], weights_at(state["step"])), "corrupt state"
            # Rank 0 is the oldest, so it has missed at most the step that failed.
            assert state["step"] >= self._state["step"] - 1, "the job has lost its progress"
            self._state = state
        return results

    def _train(self):
        """The sum is right only if all are at the same step. Its last word counts the resting."""
        comm, step = self._comm, self._state["step"]
        gradients = gradients_at(step, comm.rank)
        gradients[-1] = self.is_resting
        for total in (results := self.attempt(comm.all_reduce, gradients)):
            expected = sum(gradients_at(step, rank) for rank in range(comm.size))
            assert np.array_equal(total[:-1], expected[:-1]), f"a wrong sum at step {step}"
            self._state = {
                "step": step + 1,
                "weights": weights_at(step + 1),
                "rests": total.item(-1),
            }
        # An interrupt can follow a sum that all the others have. They must not go on with it.
        return results and self.attempt(comm.barrier)
