"""A job's members. Each has a number in the engine for life, which is never used again.

For the founders that number is their first rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorwire._bootstrap.net.connection import GarbledError, Message, decode
from tensorwire._bootstrap.peer_address import PeerAddress


@dataclass(frozen=True)
class Roster:
    """Its lists are by rank."""

    job: str
    regroups: int
    """The number of the call that made it."""
    next_member: int
    members: list[int]
    previous_ranks: list[int | None]
    ids: list[str]
    """Those of the addresses with which they joined."""
    newcomers: list[PeerAddress]
    """Of the last ranks, where they await the others' calls."""

    @classmethod
    def of_founders(cls, job: str, ids: list[str]) -> "Roster":
        return cls(job, 0, len(ids), [*range(len(ids))], [None] * len(ids), ids, [])

    @property
    def survivor_count(self) -> int:
        """They have the first ranks."""
        return len(self.members) - len(self.newcomers)

    def after(self, number: int, survivors: Sequence[int], applications: Sequence[str]) -> "Roster":
        addresses = (PeerAddress.from_message(decode(text.encode())) for text in applications)
        # Each calls those after it, so those come first that only this host can reach.
        by_id = {one.id: one for one in sorted(addresses, key=lambda one: bool(one.network))}
        newcomers = sorted(by_id.values(), key=lambda one: bool(one.network))
        end = self.next_member + len(newcomers)
        return Roster(
            self.job,
            number,
            end,
            [*(self.members[rank] for rank in survivors), *range(self.next_member, end)],
            [*survivors, *[None] * len(newcomers)],
            [*(self.ids[rank] for rank in survivors), *(one.id for one in newcomers)],
            newcomers,
        )

    def to_message(self) -> Message:
        return {**vars(self), "newcomers": [one.to_message() for one in self.newcomers]}

    @classmethod
    def from_message(cls, message: object) -> "Roster":
        match message:
            case {
                "job": str(job),
                "regroups": int(regroups),
                "next_member": int(next_member),
                "members": list(members),
                "previous_ranks": list(previous),
                "ids": list(ids),
                "newcomers": list(newcomers),
            } if len(members) == len(previous) == len(ids) > len(newcomers):
                addresses = [*map(PeerAddress.from_message, newcomers)]
                return cls(job, regroups, next_member, members, previous, ids, addresses)
        raise GarbledError("received a malformed list of members")
