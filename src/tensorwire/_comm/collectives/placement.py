"""Which ranks of a group share a host: all that a plan knows of where it runs."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain


class Placement:
    """One rank's view. It is compared by identity, and both caches of plans have it in the key."""

    def __init__(self, rank: int, hosts: tuple[int, ...]) -> None:
        self.rank, self.size, self.hosts, self.host = rank, len(hosts), hosts, hosts[rank]
        self.ranks_on: list[list[int]] = [[] for _ in range(max(hosts) + 1)]
        for member, host in enumerate(hosts):
            self.ranks_on[host].append(member)
        self.near = self.ranks_on[self.host]
        """The ranks on this host, this one included."""
        self.lanes = min(map(len, self.ranks_on))
        """How many ranks every host has to carry its traffic with the others."""

    @property
    def is_one_host(self) -> bool:
        return len(self.ranks_on) == 1

    @property
    def neighbours(self) -> list[int]:
        return following(self.near, self.rank)

    def led_by(self, root: int) -> list[list[int]]:
        """Each host's ranks, with the root's host first and the root first on it."""
        first = self.hosts[root]
        rest = self.ranks_on[first + 1 :] + self.ranks_on[:first]
        return [[root, *following(self.ranks_on[first], root)], *rest]

    def carried(self) -> list[list[int]]:
        """For each rank on this host: itself, and the far ranks whose parts pass through it."""
        carried = [[rank] for rank in self.near]
        for rank, place in self._places.items():
            if self.hosts[rank] != self.host:
                carried[place % len(carried)].append(rank)
        return carried

    def carriers(self) -> list[int]:
        """For each host, the rank there that this one's part passes through."""
        return [self.carrier(self.rank, host) for host in range(len(self.ranks_on))]

    def carrier(self, rank: int, host: int) -> int:
        ranks = self.ranks_on[host]
        return rank if self.hosts[rank] == host else ranks[self._places[rank] % len(ranks)]

    @cached_property
    def _places(self) -> dict[int, int]:
        """The ranks host by host, and each one's place in that order."""
        return {rank: place for place, rank in enumerate(chain.from_iterable(self.ranks_on))}


def following(ranks: Sequence[int], rank: int) -> list[int]:
    """The others, from the next one on: this way no two ranks send first to the same peer."""
    index = ranks.index(rank)
    return [*ranks[index + 1 :], *ranks[:index]]


def numbered(hosts: Iterable[int]) -> tuple[int, ...]:
    """From 0, in order of first appearance."""
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(host, len(numbers)) for host in hosts)


def place(rank: int, hosts: Sequence[int]) -> Placement:
    """Groups that lie alike get the same object, and so share their plans."""
    return _shared(rank, numbered(hosts))


_shared = lru_cache(maxsize=512)(Placement)
