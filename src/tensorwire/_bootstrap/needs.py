"""What a rank needs from its system in order to join, and what it says when that is lacking."""

from dataclasses import dataclass

from tensorwire._base.errors import Error
from tensorwire._bootstrap.net import descriptors

TELLING_S = 3.0
"""How long a join that a shortage has doomed goes on, at most, so that every rank learns why."""

LARGEST_SIZE = 1 << 20  # As many descriptors as Linux allows a process by default.

# Besides those for peers. First for listeners and the store, then for the engine and the observer.
_FEWEST_OTHERS = 10
_MOST_OTHERS = 32  # A host may have many addresses to listen on and to call.


@dataclass(frozen=True)
class Needs:
    """A socket for each peer, and a doorbell for each that shares memory with us.

    A rank 0 that serves the store has the members' connections to it in the doorbells' place.
    """

    rank: int
    size: int
    in_use: int

    @staticmethod
    def most(size: int) -> int:
        return 2 * (size - 1) + _MOST_OTHERS

    @staticmethod
    def most_for_newcomers(count: int) -> int:
        """They are linked all at once, so each has its link's memory and its area open too."""
        return 4 * count + _MOST_OTHERS

    def are_met(self, local_peers: int) -> bool:
        return self.in_use + self.size - 1 + local_peers + _FEWEST_OTHERS <= descriptors.limit()

    def shortage(self) -> Error:
        who = f"rank {self.rank} in a job of size {self.size}"
        return descriptors.shortage(who, self.in_use + self.most(self.size))


def no_thread(rank: int) -> Error:
    return Error(
        f"rank {rank} cannot start a thread: it is at its limit of threads (`ulimit -u`, or the "
        "container's), or has no memory for a stack"
    )
