"""Judges the members' reports against each other, and against what the conductor did to them."""

from collections import Counter, defaultdict

import numpy as np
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


class Record:
    """What the members of one generation have reported."""

    def __init__(self):
        self.views = {}  # by process
        self.outcomes = defaultdict(dict)  # by call and process
        self.books = {}  # by rank
        self.failures = []
        self.interrupted = set()  # processes


class Ledger:
    def __init__(self):
        self.totals = Counter()
        self.gone = set()
        """The processes that were killed, or are meant to be left behind."""
        self.apart = set()
        """Those of them that were alive when they lost a link to the job."""
        self._records = defaultdict(Record)
        self._processes = {}  # by id

    def note(self, process, report):
        match report:
            case Regrouped(before, call, outcome):
                process.outcome = outcome
                if isinstance(outcome, View):
                    self._note_view(process, before, outcome)
                else:
                    self.totals[f"regroups: {outcome}"] += 1
                    assert outcome != LEFT_OUT or process in self.apart, f"{process} was left out"
                if before:
                    record = self._records[before.generation]
                    # An interrupt can take the place of an unchanged result, and shift its count.
                    if process in record.interrupted and isinstance(outcome, View):
                        call = outcome.generation.number - before.generation.number - 1
                    record.outcomes[call][process] = outcome
            case Interrupted(generation):
                self._records[generation].interrupted.add(process)
            case Stepped():
                process.step = report
            case Failed(generation):
                self._records[generation].failures.append(report)
                self.totals["failed steps"] += 1
            case Drained(view, books):
                self._records[view.generation].books[view.rank] = books
                self.totals.update(books.events)

    def processes_of(self, generation):
        """By rank. One that never returned from its first regroup is None."""
        return [self._processes.get(one) for one in generation.ids]

    def audit(self, below):
        """Check and forget the generations before this number, which every live member has left."""
        for generation, record in [*self._records.items()]:
            processes = self.processes_of(generation)
            healthy = {r for r, one in enumerate(processes) if one and one not in self.gone}
            self._check_views(generation, record, processes, healthy)
            if generation.number < below:
                self._check_outcomes(generation, record, healthy)
                self._check_messages(generation, record, processes, healthy)
                is_explained = (
                    len(healthy) < len(processes)
                    or record.interrupted
                    or any(failure.is_mishap for failure in record.failures)
                )
                assert is_explained or not record.failures, f"no cause for {record.failures}"
                del self._records[generation]
                self.totals["generations"] += 1

    def _note_view(self, process, before, view):
        ids = view.generation.ids
        self._records[view.generation].views[process] = view
        assert self._processes.setdefault(ids[view.rank], process) is process, f"{view} is taken"
        own = view.previous_ranks[view.rank]
        assert own == (before and before.rank), f"{process} went from {before} to {view}"
        if before:
            old = before.generation.ids
            kept = [rank for rank, one in enumerate(old) if one in ids]
            is_in_order = [old[rank] for rank in kept] == [*ids[: len(kept)]]
            assert is_in_order, f"the survivors changed order, from {before} to {view}"
            expected = (*kept, *[None] * (len(ids) - len(kept)))
            assert view.previous_ranks == expected, f"wrong previous_ranks: {before} to {view}"
            assert len(ids) >= majority_of(len(old)), f"a minority went on: {before} to {view}"

    def _check_views(self, generation, record, processes, healthy):
        assert len({view.previous_ranks for view in record.views.values()}) <= 1, record.views
        truth = [processes[rank].host for rank in healthy]
        for process, view in record.views.items():
            if process in self.apart:
                continue
            firsts = [*dict.fromkeys(view.hosts)]
            pairs = {*zip(truth, (view.hosts[rank] for rank in healthy), strict=True)}
            is_right = len(pairs) == len({*truth}) == len({number for _, number in pairs})
            is_right = is_right and firsts == [*range(len(firsts))]
            assert is_right or process in self.gone, f"wrong hosts for {processes}: {view}"

    def _check_outcomes(self, generation, record, healthy):
        for call, outcomes in record.outcomes.items():
            where = f"call {call} in {generation} ended {outcomes}"
            new = {one.generation for one in outcomes.values() if isinstance(one, View)}
            assert len(new) <= 1, f"the members disagree: {where}"
            # One that is cut off during a call may keep the old communicator.
            among = {p: one for p, one in outcomes.items() if p not in self.apart}
            assert not (new and UNCHANGED in among.values()), f"the members disagree: {where}"
            living = [one for process, one in among.items() if process not in self.gone]
            assert len({one == TOO_FEW for one in living}) <= 1, f"not all raised: {where}"
            if TOO_FEW in among.values():
                assert len(healthy) < majority_of(len(generation.ids)), f"enough, but {where}"
            for successor in new:
                dropped = [rank for rank in healthy if generation.ids[rank] not in successor.ids]
                assert not dropped, f"healthy ranks {dropped} were dropped: {where}"

    def _check_messages(self, generation, record, processes, healthy):
        for rank in healthy:
            books, where = record.books[rank], f"rank {rank} in {generation}"
            # A send may also fail if its receiver regroups with a full budget.
            refusing = [peer for peer in books.blamed & healthy if processes[peer].has_room]
            assert not refusing, f"{where} could not send to {refusing}"
            for peer in healthy:
                theirs = record.books[peer]
                came = np.setdiff1d(books.received[peer], theirs.doubtful[rank]).tolist()
                sent = sorted(theirs.sent[rank])
                assert came == sent, f"{where} got {came} of rank {peer}'s {sent}"
