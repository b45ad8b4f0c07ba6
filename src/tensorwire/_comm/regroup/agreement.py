"""Agreeing on the next members while ranks die and links break. It does no I/O.

This is Lamport's Paxos with the leader of Buntinas's consensus for MPI (IPDPS 2012): the oldest
rank that is not lost. A quorum is all the ranks that the leader has not lost, and at least
`min_size`.

    member -> leader   Report, once every other member has called or is lost; again after each loss
    leader -> members  Proposal; again after each loss
    member -> leader   Acceptance
    each -> all        Decision, before it returns, so that nobody needs a rank that has returned

Whoever accepts a proposal expels the ranks that it leaves out, and hears no more from them. So two
ranks that keep their link never decide differently.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

Ballot = tuple[int, int]  # The leader, and which of its proposals.


class Verdict(NamedTuple):
    survivors: tuple[int, ...]
    newcomers: tuple[str, ...]
    unmet_size: int = 0
    """If it is not 0, they are fewer than this, and nothing changes."""


class Report(NamedTuple):
    lost: tuple[int, ...]
    min_size: int
    applicants: tuple[str, ...]
    ballot: Ballot | None
    accepted: Verdict | None


class Proposal(NamedTuple):
    ballot: Ballot
    present: tuple[int, ...]
    verdict: Verdict


class Acceptance(NamedTuple):
    ballot: Ballot


class Decision(NamedTuple):
    ballot: Ballot


Message = Report | Proposal | Acceptance | Decision
Outcome = Verdict | Literal["unchanged", "left out"]


class Send(NamedTuple):
    to: int
    message: Message


class Expel(NamedTuple):
    member: int


def packed(message: Message) -> tuple[Any, ...]:
    return type(message).__name__, *message


def unpacked(value: tuple[Any, ...]) -> Message:
    match value:
        case "Report", lost, min_size, applicants, ballot, accepted:
            return Report(lost, min_size, applicants, ballot, accepted and Verdict(*accepted))
        case "Proposal", ballot, present, verdict:
            return Proposal(ballot, present, Verdict(*verdict))
        case "Acceptance", ballot:
            return Acceptance(ballot)
        case "Decision", ballot:
            return Decision(ballot)
    raise ValueError("a member sent a malformed message in regroup()")


class Agreement:
    """One rank's part in one call. Members are numbered from the oldest, and links keep order."""

    def __init__(
        self, own: int, size: int, min_size: int, applicants: Callable[[], tuple[str, ...]]
    ) -> None:
        self.outcome: Outcome | None = None
        self._own, self._size = own, size
        self._min_size, self._applicants = min_size, applicants
        self._lost: set[int] = set()
        self._reported: int | None = None  # How many were lost at the last report.
        self._accepted: dict[Ballot, Verdict] = {}
        self._effects: list[Send | Expel] = []
        # As a leader, now or later.
        self._reports: dict[int, Report] = {}
        self._inherited: tuple[Ballot, Verdict] | None = None
        self._proposal: Proposal | None = None
        self._acceptors: set[int] = set()

    def step(
        self,
        messages: Iterable[tuple[int, Message]],
        lost: Collection[int],
        passed: Collection[int],
        all_have_called: bool,
    ) -> Sequence[Send | Expel]:
        """Take in what has happened, and return what to do, in order.

        `messages` must hold the last ones of the `lost`. Those in `passed` have got through the
        call's barrier, and may have returned with nothing changed.
        """
        self._effects = []
        for sender, message in messages:
            if self.outcome is None and sender not in self._lost:
                self._hear(sender, message)
        if self.outcome is None and not self._lost.issuperset(passed):
            self.outcome = "unchanged"
        self._lost.update(lost)
        if self.outcome is None and all_have_called:
            self._report()
            self._lead()
        return self._effects

    def _live(self) -> list[int]:
        return [member for member in range(self._size) if member not in self._lost]

    def _send(self, to: int, message: Message) -> None:
        if to == self._own:
            self._hear(to, message)
        else:
            self._effects.append(Send(to, message))

    def _hear(self, sender: int, message: Message) -> None:
        match message:
            case Report(ballot=ballot, accepted=accepted):
                self._reports[sender] = message
                if ballot and accepted and ballot[0] != self._own:
                    self._inherited = max((ballot, accepted), self._inherited or (ballot, accepted))
            case Proposal(ballot, present, verdict):
                self._accepted[ballot] = verdict
                left_out = sorted({*self._live()}.difference(present))
                self._effects += map(Expel, left_out)
                self._lost.update(left_out)
                self._send(sender, Acceptance(ballot))
            case Acceptance(ballot) if self._proposal and ballot == self._proposal.ballot:
                self._acceptors.add(sender)
            case Decision(ballot):
                self.outcome = self._accepted[ballot]
                others = (one for one in self._live() if one not in (self._own, sender))
                self._effects += (Send(other, message) for other in others)

    def _report(self) -> None:
        if self._reported == len(self._lost):
            return
        self._reported = len(self._lost)
        ballot = max(self._accepted, default=None)
        accepted = self._accepted[ballot] if ballot else None
        report = Report(
            (*sorted(self._lost),), self._min_size, self._applicants(), ballot, accepted
        )
        self._send(self._live()[0], report)

    def _lead(self) -> None:
        live = self._live()
        if live[0] != self._own or not all(member in self._reports for member in live):
            return
        present = self._in_touch(live)
        if present is None:
            return
        if self._own not in present:
            self.outcome = "left out"
            return
        verdict = self._verdict_for(present)
        if not self._proposal or self._proposal[1:] != (present, verdict):
            ballot = self._own, self._proposal.ballot[1] + 1 if self._proposal else 0
            self._proposal, self._acceptors = Proposal(ballot, present, verdict), set()
            for member in present:
                self._send(member, self._proposal)
        if self._acceptors.issuperset(present):
            self._hear(self._own, Decision(self._proposal.ballot))

    def _in_touch(self, live: list[int]) -> tuple[int, ...] | None:
        """Of two that have lost each other, the older stays. None until both have said so.

        Until then the one that has not may be dead, and the other must not go in its place.
        """
        among = set(live)
        lost_by = {one: among.intersection(self._reports[one].lost) for one in live}
        if any(one not in lost_by[other] for one in live for other in lost_by[one]):
            return None
        if self._inherited:
            among.intersection_update(self._inherited[1].survivors)
        present: dict[int, None] = {}
        for member in live:
            if member in among and not any(one in present for one in lost_by[member]):
                present[member] = None
        return (*present,)

    def _verdict_for(self, present: tuple[int, ...]) -> Verdict:
        """One that an earlier leader proposed stands, since a rank may have returned with it."""
        reports = [self._reports[member] for member in present]
        applicants = dict.fromkeys(one for report in reports for one in report.applicants)
        verdict = self._inherited[1] if self._inherited else Verdict(present, (*applicants,))
        min_size = max(report.min_size for report in reports)
        if len(present) + len(verdict.newcomers) < min_size:
            return Verdict(present, verdict.newcomers, min_size)
        return verdict
