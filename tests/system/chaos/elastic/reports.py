"""What a process tells the conductor as it happens, so that it is known even after a kill."""

from typing import NamedTuple

UNCHANGED, TOO_FEW, LEFT_OUT = "unchanged", "too few", "left out"


class Generation(NamedTuple):
    """Names one communicator on all its members."""

    number: int
    ids: tuple  # by rank

    def __repr__(self):
        return f"generation {self.number} of {' '.join(one[:4] for one in self.ids)}"


class View(NamedTuple):
    generation: Generation
    rank: int
    previous_ranks: tuple
    hosts: tuple

    @classmethod
    def of(cls, comm):
        # Asking the others who they are would miss the view of one that dies at once.
        roster = comm._world.standing.roster
        assert len(roster.ids) == comm.size
        generation = Generation(roster.regroups, tuple(roster.ids))
        return cls(generation, comm.rank, comm.previous_ranks, comm.hosts)


class Regrouped(NamedTuple):
    before: View | None
    call: int  # counted from the start of that generation
    outcome: View | str


class Interrupted(NamedTuple):
    """A call of regroup was."""

    generation: Generation


class Stepped(NamedTuple):
    generation: Generation
    began: float


class Failed(NamedTuple):
    """A step did. It is a mishap if the cause was this rank's own timeout or interrupt."""

    generation: Generation
    is_mishap: bool
    error: str


class Drained(NamedTuple):
    view: View
    books: object  # `blamed` has the ranks to which a send failed


class Tripped(NamedTuple):
    """The process is about to send itself this signal."""

    signal: int


class Visited(NamedTuple):
    """A client has had all its answers, or else has lost the server."""

    answers: int | None


def majority_of(size):
    return size // 2 + 1
