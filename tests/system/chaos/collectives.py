"""Rounds of collectives, each on a new group, in which every result is checked.

A failure ends its round. All the ranks draw the rounds from one seed, so they meet in the next.
"""

import random
from collections import ChainMap
from typing import NamedTuple

import numpy as np
from support.children import DEADLINE
from system.chaos.party import TIMEOUTS, Party
from system.chaos.traffic import NOISE

import tensorwire as tw

LENGTHS = (1, 1, 1, 100, 100, 100, 9000, 9000, 70_000)
CALLS_IN_A_ROUND = 6
# How a round ended for a rank. After a mishap of its own, the others may be `LET_DOWN`.
COMPLETE, MISHAP, LET_DOWN, TOLD = "complete", "mishap", "let down", "told of a disagreement"


class Round(NamedTuple):
    members: list
    disagree: bool
    end: str


def calls_and_results(rank, root, parts):
    """For each collective, how to get its arguments and its result, given each rank's array."""
    mine, size = parts[rank], len(parts)

    def total(count=size):
        return sum(parts[:count])

    return {
        "barrier": lambda: ((), None),
        "all_reduce": lambda: ((mine.copy(),), total()),
        "reduce": lambda: ((mine.copy(), root), total() if rank == root else mine),
        "scan": lambda: ((mine.copy(),), total(rank + 1)),
        "reduce_scatter": lambda: ((mine,), np.array_split(total(), size)[rank]),
        "broadcast": lambda: ((mine, root), parts[root]),
        "broadcast_into": lambda: ((mine.copy(), root), parts[root]),
        "gather": lambda: ((mine, root), parts if rank == root else None),
        "all_gather": lambda: ((mine,), parts),
        "scatter": lambda: ((parts, root), mine),
        "all_to_all": lambda: (([mine + to for to in range(size)],), [one + rank for one in parts]),
    }


class Member(Party):
    def __init__(self, comm, seed, keepers):
        super().__init__(f"{seed} {comm.rank}")
        self._comm, self._seed, self._keepers = comm, seed, keepers

    def run(self):
        number = 0
        while not self.stopping:
            number += 1
            shared = random.Random(f"{self._seed} {number}")
            ranks = self._keepers if shared.random() < 0.3 else range(self._comm.size)
            members = shared.sample(ranks, shared.randint(2, len(ranks)))
            if self._comm.rank in members:
                disagree = shared.random() < 0.15
                group = self._comm.group(members, f"round {number}")
                self.books.rounds[number] = Round(
                    members, disagree, self._play(group, shared, disagree)
                )
                self.insist(group.close)
                # To close a group is to be lost in it. The conductor judges the rounds instead.
                self.books.blamed.clear()
                self.nap(0.02)

    def _play(self, group, shared, disagree):
        try:
            went_well = self._assemble(group) and (
                self._disagree(group, shared)
                if disagree
                else all(self._call(group, shared) for _ in range(CALLS_IN_A_ROUND))
            )
        except tw.MismatchError:
            if not disagree:
                raise
            self.books.events["disagreements told"] += 1
            return TOLD
        except tw.Error as error:
            if type(error) is not tw.Error:  # Another member was interrupted, or out of memory.
                raise
            went_well, self.failure = False, tw.PeerLostError
        if went_well:
            return COMPLETE
        self.books.events["failed collectives"] += 1
        return LET_DOWN if self.failure is tw.PeerLostError else MISHAP

    def _assemble(self, group):
        """Not a collective, which could not be cancelled if a member has finished for good."""
        ranks = range(group.size)
        requests = [*map(group.irecv, ranks), *(group.isend(None, rank) for rank in ranks)]
        while not self.attempt(tw.wait_all, requests, timeout=0.05):
            if self.stopping or self.failure is not tw.TimeoutError:
                for request in requests:
                    request.cancel()
                return False
        return True

    def _disagree(self, group, shared):
        dissident = shared.randrange(1, group.size)
        root = dissident if group.rank == dissident else 0
        calls = [(group.broadcast, group.rank, root), *[(group.barrier,)] * 3]
        return all(self.attempt(*call, timeout=DEADLINE) for call in calls)

    def _call(self, group, shared):
        length, shift = shared.choice(LENGTHS), shared.randrange(100_000)
        parts = [NOISE[shift + rank :][:length] for rank in range(group.size)]
        choices = calls_and_results(group.rank, shared.randrange(group.size), parts)
        name = shared.choice([*choices])
        arguments, expected = choices[name]()
        if self.random.random() < 0.3:
            started = self.attempt(getattr(group, f"i{name}"), *arguments)
            results = started and self.attempt(started[0].wait, timeout=DEADLINE)
        else:
            timeout = self.random.choice(TIMEOUTS) if self.random.random() < 0.02 else DEADLINE
            results = self.attempt(getattr(group, name), *arguments, timeout=timeout)
        for result in results:
            assert np.array_equal(result, expected), f"{name} of {length} gave a wrong result"
            self.books.events["collectives"] += 1
        return bool(results)


def check_rounds(books, are_severed):
    """Every failure has a cause, and every disagreement is told. `books` is by rank."""
    rounds = ChainMap(*(one.rounds for one in books.values()))
    for number, (members, disagree, _) in rounds.items():
        if any(are_severed(one, other) for one in members for other in members):
            continue
        # A member that stopped before the round is missing from it.
        ends = [books[rank].rounds.get(number, Round([], False, MISHAP)).end for rank in members]
        if MISHAP not in ends:
            is_right = TOLD in ends if disagree else {*ends} == {COMPLETE}
            assert is_right, f"round {number} of ranks {members} ended {ends}; {disagree=}"


def collectives(comm, seed, keepers):
    return [Member(comm, seed, keepers)]
