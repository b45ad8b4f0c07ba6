"""Finding ranks that wait for each other in a cycle.

Start by taking every blocked rank as stuck. Then release each rank with a wait that some rank which
is not stuck could end, until nothing changes. A rank that gave no report is never stuck. What is
left waits only for itself, so following the waits leads to a cycle.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorwire._comm.observe.report import Operation, Report

_Rank = tuple[str, int]


@dataclass(frozen=True)
class Need:
    """A blocked operation, which cannot end until one of `ranks` acts."""

    report: Report
    operation: Operation
    ranks: list[int]

    @property
    def targets(self) -> list[_Rank]:
        return [(self.report["job"], rank) for rank in self.ranks]


@dataclass(frozen=True)
class Cycle:
    """Each step waits for the next. It is not `certain` if another thread could break it."""

    steps: list[Need]
    certain: bool


@dataclass
class _Call:
    """What one thread is blocked on. `None` is an operation that will end by itself."""

    for_any: bool
    needs: list[Need | None]
    ranks: set[_Rank]

    def obstacle(self, stuck: set[_Rank]) -> Need | None:
        held = [need for need in self.needs if need and stuck.issuperset(need.targets)]
        return held[0] if held and (not self.for_any or len(held) == len(self.needs)) else None


def cycles(earlier: Sequence[Report], later: Sequence[Report]) -> list[Cycle]:
    """Ranks report at different moments, so only waits that are in both surveys count."""
    lasting = {_identity(report, one) for report in earlier for one in report["operations"]}
    calls = _calls(later, lasting)
    of_rank: dict[_Rank, list[_Call]] = {}
    without_help: dict[_Rank, list[_Call]] = {}
    callbacks = _callbacks(later, lasting)
    for report in later:
        rank, blocked = (report["job"], report["rank"]), calls[report["process"]]
        others = [thread for thread in report["threads"] if thread["id"] not in blocked]
        if any(thread["is_main"] and not thread["waits_for_threads"] for thread in others):
            continue
        # Where threads are the ranks of a job, each stands for its own rank.
        own = [call for call in blocked.values() if _is_of(call, rank)]
        if own:
            of_rank[rank] = own
            if not others and len(own) == len(blocked):
                without_help[rank] = own + callbacks[report["process"]]
    certain = _stuck(without_help)
    found: dict[frozenset[int], Cycle] = {}
    for stuck in (certain, _stuck(of_rank)):
        for steps in _loops(of_rank, stuck):
            key = frozenset(id(step.operation) for step in steps)
            found.setdefault(key, Cycle(steps, stuck is certain))
    return list(found.values())


def awaited(report: Report, operation: Operation) -> list[list[int]]:
    """One rank of each list must act for the operation to end."""
    if operation["kind"] == "collective":
        peers = {
            part["peer"]
            for part in report["operations"]
            if part["of_collective"] and part["group"] == operation["group"]
            if not part["under_way"]
        }
        return [[peer] for peer in sorted(peer for peer in peers if peer is not None)]
    if operation["under_way"] or report["is_server"]:  # A client may always come, or act.
        return []
    if operation["peer"] is not None:
        return [[operation["peer"]]]
    members = report["groups"].get(operation["group"] or "", range(report["size"]))
    others = [rank for rank in members if rank != report["rank"] and rank not in report["lost"]]
    return [others or [report["rank"]]]


def _identity(report: Report, operation: Operation) -> tuple[object, ...]:
    wait, stats = operation["wait"], report["stats"]
    # A collective lasts while its messages flow, and a root may only send.
    messages = stats["messages_sent"] + stats["messages_received"]
    traffic = messages if operation["kind"] == "collective" else None
    return report["job"], report["rank"], operation["number"], wait and wait["since_ns"], traffic


def _calls(
    reports: Sequence[Report], lasting: set[tuple[object, ...]]
) -> dict[str, dict[int, _Call]]:
    """By process and thread. One call may wait on several communicators."""
    calls: dict[str, dict[int, _Call]] = defaultdict(dict)
    for report in reports:
        for operation in report["operations"]:
            if (wait := operation["wait"]) is None:
                continue
            of_process = calls[report["process"]]
            call = of_process.setdefault(wait["thread"], _Call(wait["for_any"], [], set()))
            call.ranks.add((report["job"], report["rank"]))
            choices = awaited(report, operation) if _identity(report, operation) in lasting else []
            call.needs += [Need(report, operation, ranks) for ranks in choices]
            if not choices or not report["all_listed"]:
                call.needs.append(None)
    return calls


def _callbacks(
    reports: Sequence[Report], lasting: set[tuple[object, ...]]
) -> dict[str, list[_Call]]:
    """By process. A future's callback is like a thread that waits for it, and then may send."""
    calls: dict[str, list[_Call]] = defaultdict(list)
    for report in reports:
        for operation in report["operations"]:
            wait = operation["wait"]
            if operation["watched"] and (wait is None or wait["on_future"]):
                lasts = _identity(report, operation) in lasting
                choices = awaited(report, operation) if lasts else []
                needs: list[Need | None] = [Need(report, operation, ranks) for ranks in choices]
                calls[report["process"]].append(_Call(False, needs, set()))
    return calls


def _is_of(call: _Call, rank: _Rank) -> bool:
    return rank in call.ranks or all(job != rank[0] for job, _ in call.ranks)


def _stuck(of_rank: dict[_Rank, list[_Call]]) -> set[_Rank]:
    stuck = set(of_rank)
    while free := {r for r in stuck if not all(call.obstacle(stuck) for call in of_rank[r])}:
        stuck -= free
    return stuck


def _loops(of_rank: dict[_Rank, list[_Call]], stuck: set[_Rank]) -> Iterator[list[Need]]:
    seen: set[_Rank] = set()
    for rank in sorted(stuck):
        path: dict[_Rank, Need] = {}
        while rank not in seen and (need := of_rank[rank][0].obstacle(stuck)):
            seen.add(rank)
            path[rank] = need
            rank = need.targets[0]
        if rank in path:
            steps = [*path.values()][[*path].index(rank) :]
            first = min(range(len(steps)), key=lambda index: steps[index].report["rank"])
            yield steps[first:] + steps[:first]
