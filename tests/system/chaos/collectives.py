"""Rounds of collectives, each on a new group, in which every result is checked.

A failure ends its round. All the ranks draw the rounds from one seed, so they meet in the next.
"""

import random
from collections import ChainMap
from typing import NamedTuple

import numpy as np
from support.children import DEADLINE
from support.collective_cases import is_same
from system.chaos.party import TIMEOUTS, Party

import tensorwire as tw

# The longer ones take several posts, and the longest more than an area holds.
LENGTHS = (1, 1, 100, 100, 9000, 9000, 40_001, 70_000, 70_000, 300_001)
SHIFTS = 100_000
NOISE = np.random.default_rng(0).integers(0, 2**32, max(LENGTHS) + SHIFTS + 8, np.uint32)
CALLS_IN_A_ROUND = 6
# How a round ended for a rank. After a mishap of its own, the others may be `LET_DOWN`.
COMPLETE, MISHAP, LET_DOWN, TOLD = "complete", "mishap", "let down", "told of a disagreement"


class Round(NamedTuple):
    members: list
    disagree: bool
    end: str


def calls_and_results(rank, root, parts, mine):
    """For each collective, how to get its arguments and its result, given each rank's array.

    `mine` is a copy of this rank's, which may be written.
    """
    size, each = len(parts), len(mine) // len(parts)
    evenly, own = slice(each * size), slice(each * rank, each * (rank + 1))

    def total(count=size):
        return sum(parts[:count])

    def blank(count):
        return np.zeros(count, mine.dtype)

    def joined(span):
        return np.concatenate([one[span] for one in parts])

    def tree(array):
        leaves = {"even": array[:100:2], "odd": array[1:100:2], "rest": array[100:]}
        return dict(sorted(leaves.items(), reverse=rank % 2 == 1))

    return {
        "barrier": lambda: ((), None),
        "all_reduce": lambda: ((mine,), total()),
        "reduce": lambda: ((mine, root), total() if rank == root else parts[rank]),
        "scan": lambda: ((mine,), total(rank + 1)),
        "reduce_scatter": lambda: ((mine,), np.array_split(total(), size)[rank]),
        "broadcast": lambda: ((mine, root), parts[root]),
        "broadcast of a tree": lambda: ((tree(mine), root), tree(parts[root])),
        "broadcast_into": lambda: ((mine, root), parts[root]),
        "broadcast_into of a tree": lambda: ((tree(mine), root), tree(parts[root])),
        "gather": lambda: ((mine, root), parts if rank == root else None),
        "all_gather": lambda: ((mine,), parts),
        "scatter": lambda: ((parts, root), parts[rank]),
        "all_to_all": lambda: (([mine + to for to in range(size)],), [one + rank for one in parts]),
        "all_gather_into": lambda: ((blank(each * size), mine[:each]), joined(slice(each))),
        "scatter_into": lambda: ((blank(each), mine[evenly], root), parts[root][own]),
        "all_to_all_into": lambda: ((blank(each * size), mine[evenly]), joined(own)),
        "reduce_scatter_into": lambda: ((blank(each), mine[evenly]), total()[own]),
    }


def disagreements(group, x, dissents):
    """Calls in which one member differs from the rest, most of them once data is under way."""
    shorter = x[: len(x) - dissents]
    return [
        (group.broadcast, x, group.rank if dissents else 0),
        (group.broadcast_into, x, group.rank if dissents else 0),
        (group.broadcast_into, {"x": shorter}),
        (group.all_reduce, shorter),
        (group.all_reduce, x, "max" if dissents else "sum"),
        (group.scan if dissents else group.reduce_scatter, x),
    ]


class Member(Party):
    def __init__(self, comm, seed, keepers):
        super().__init__(f"{seed} {comm.rank}")
        self._comm, self._seed, self._keepers = comm, seed, keepers
        # It lasts, since an array is read in place only from its second collective on.
        self._lendable = tw.empty(max(LENGTHS), np.uint32)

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
        x = self._copy_of(NOISE[: shared.choice(LENGTHS)])
        call = shared.choice(disagreements(group, x, group.rank == dissident))
        return all(self.attempt(*one, timeout=DEADLINE) for one in [call, *[(group.barrier,)] * 3])

    def _copy_of(self, array):
        if self.random.random() < 0.5:
            return array.copy()
        self._lendable[: len(array)] = array
        return self._lendable[: len(array)]

    def _call(self, group, shared):
        length, shift = shared.choice(LENGTHS), shared.randrange(SHIFTS)
        parts = [NOISE[shift + rank :][:length] for rank in range(group.size)]
        mine = self._copy_of(parts[group.rank])
        choices = calls_and_results(group.rank, shared.randrange(group.size), parts, mine)
        kind = shared.choice([*choices])
        name, (arguments, expected) = kind.split()[0], choices[kind]()
        if self.random.random() < 0.3:
            started = self.attempt(getattr(group, f"i{name}"), *arguments)
            results = started and self.attempt(started[0].wait, timeout=DEADLINE)
            is_over = bool(results)
        else:
            timeout = self.random.choice(TIMEOUTS) if self.random.random() < 0.02 else DEADLINE
            results = self.attempt(getattr(group, name), *arguments, timeout=timeout)
            is_over = True
        for result in results:
            assert is_same(result, expected), f"{kind} of {length} gave a wrong result"
            self.books.events["collectives"] += 1
        if is_over:
            mine[:] = 0  # Whoever still reads it must not get a result.
        else:
            self._lendable = tw.empty(max(LENGTHS), np.uint32)  # The request may yet write the old.
        return bool(results)

    def close(self):
        self._lendable = None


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
