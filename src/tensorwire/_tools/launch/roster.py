"""Which process runs each rank, what it has told us, and who could be restarted as what."""

from dataclasses import dataclass

from tensorwire._bootstrap.mailbox import Subject


@dataclass
class Incarnation:
    """One of the processes that a rank has in the course of a job."""

    rank: int
    restart_count: int = 0
    is_replacement: bool = False
    """It was started after the elastic job had formed."""
    is_member: bool = False
    lost_a_peer: bool = False
    stands_for: tuple[int, int] | None = None
    """Of a replacement: which of the members' failures it makes good, from 1, and its status."""

    @property
    def name(self) -> str:
        """The sender that its notes name. Not a process id, since its child may post them."""
        return f"{self.rank}.{self.restart_count}"

    @property
    def awaits_admission(self) -> bool:
        return self.is_replacement and not self.is_member


class Roster:
    def __init__(self) -> None:
        self.running: dict[int, Incarnation] = {}
        """By process id."""
        self._latest: dict[str, Incarnation] = {}
        self._has_formed = False
        self._members_failed = self._members_dropped = 0

    def add(self, pid: int, incarnation: Incarnation) -> None:
        self.running[pid] = self._latest[incarnation.name] = incarnation

    def replace(self, failed: Incarnation, pid: int, successor: Incarnation) -> None:
        del self._latest[failed.name]
        self.add(pid, successor)

    def take_note(self, subject: Subject, sender: str) -> None:
        self._has_formed |= subject is Subject.IS_A_MEMBER
        self._members_dropped += subject is Subject.DROPPED_A_MEMBER
        # What a replaced process left running may still post. That says nothing of its successor.
        if incarnation := self._latest.get(sender):
            incarnation.is_member |= subject is Subject.IS_A_MEMBER
            incarnation.lost_a_peer |= subject is Subject.LOST_A_PEER

    def successor_of(self, failed: Incarnation, status: int) -> Incarnation:
        successor = Incarnation(failed.rank, failed.restart_count + 1, self._has_formed)
        if failed.awaits_admission:
            successor.stands_for = failed.stands_for
        elif self._has_formed:
            self._members_failed += 1
            successor.stands_for = self._members_failed, status
        return successor

    def failures_at_the_end(self) -> list[tuple[int, int]]:
        """Each rank and status after which the job never regrouped, as in saving its result."""
        waiting = [(one.stands_for, one.rank) for one in self.running.values() if one.stands_for]
        return [
            (rank, status) for (nth, status), rank in sorted(waiting) if nth > self._members_dropped
        ]

    def has_no_member_left(self) -> bool:
        """A founder counts even without its note, which may be on its way."""
        return self._has_formed and all(each.awaits_admission for each in self.running.values())
