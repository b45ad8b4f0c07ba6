"""The text of `tensorwire status`."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorwire._base.settings import size_text
from tensorwire._comm.observe.deadlock import Cycle, awaited
from tensorwire._comm.observe.report import Envelope, Operation, Report, group_name, peers_in
from tensorwire._comm.observe.slowness import Slow
from tensorwire._comm.observe.survey import Rank
from tensorwire._core import PUBLICATION_CONTEXT

_LEAST_SHOWN_SECONDS = 0.05


def lines(
    ranks: Sequence[Rank], cycles: Sequence[Cycle], slow: Sequence[Slow], most: int | None
) -> Iterator[str]:
    """`most` bounds each list of a rank."""
    if not ranks:
        yield "No tensorwire job of this user is running on this host."
    paragraphs = [
        *([*_job([*job], most)] for _, job in itertools.groupby(ranks, lambda rank: rank.job)),
        *([*_slow(one, ranks, most)] for one in slow),
        *([*_cycle(cycle)] for cycle in cycles),
    ]
    for count, paragraph in enumerate(paragraphs):
        yield from [""] * (count > 0)
        yield from map(_printable, paragraph)


def no_match(wanted: str, ranks: Sequence[Rank]) -> Iterator[str]:
    yield f"no job has the id, name, script or process {wanted!r}."
    yield "These are running:" if ranks else "No job of this user is running on this host."
    for _, job in itertools.groupby(ranks, lambda rank: rank.job):
        yield _printable(f"  {_title([*job])}")


def _printable(line: str) -> str:
    """Names come from the program, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def _title(ranks: Sequence[Rank]) -> str:
    title, size = f"Job {ranks[0].job}", ranks[0].size
    if report := next((rank.report for rank in ranks if rank.report), None):
        program = os.path.basename(report["program"]) or "python"
        if report["is_server"]:
            clients = sum(not peer["lost"] for _, peer in peers_in(report["stats"])) - 1
            counts = f"{_count(clients, 'client')}, of {report['size'] - 1:,} so far"
            return f"Server {ranks[0].job} ({program}) at {report['name']}: {counts}"
        title += f" ({program}, {report['name']!r})"
    return f"{title}: {_count(size, 'rank')}" + f", {len(ranks)} found here" * (len(ranks) < size)


def _job(ranks: Sequence[Rank], most: int | None) -> Iterator[str]:
    yield _title(ranks)
    for rank in ranks:
        yield f"  rank {rank.rank}, pid {rank.pid}"
        details = _rank(rank.report, most) if rank.report else [f"no answer: {rank.silence}"]
        yield from (f"    {line}" for line in details)


def _rank(report: Report, most: int | None) -> Iterator[str]:
    by_thread: dict[int | None, list[Operation]] = defaultdict(list)
    for operation in report["operations"]:
        if not operation["of_collective"]:
            by_thread[operation["wait"]["thread"] if operation["wait"] else None].append(operation)
    for thread in sorted(report["threads"], key=lambda thread: not thread["is_main"]):
        place = f"at {thread['at']}" + f" in thread {thread['name']}" * (not thread["is_main"])
        operations = by_thread.get(thread["id"], [])
        if operations and (wait := operations[0]["wait"]):
            aims = [_aim(report, operation) for operation in operations]
            if len(aims) == 1:
                yield f"waiting {wait['seconds']:.1f} s {place} to {aims[0]}"
            else:
                title = f"waiting {wait['seconds']:.1f} s {place} for "
                yield from _listing(title + ("one of" if wait["for_any"] else "all of"), aims, most)
        elif thread["is_main"]:
            yield f"{'closing' if report['closing'] else 'running'} {place}"
    yield from _listing("requests", [_aim(report, one) for one in by_thread[None]], most)
    if not report["all_listed"]:
        yield f"{report['stats']['pending']:,} operations are pending in all"
    messages = [_message(report, one) for one in report["unmatched"]]
    yield from _listing("unmatched messages", messages, most, report["stats"]["unmatched"])
    if report["lost"] and not report["is_server"]:
        yield f"has lost {_ranks(report['lost'])}"
    yield from _listing("traffic", [*_traffic(report)], most)
    if report["stats"]["seconds_waited"] >= _LEAST_SHOWN_SECONDS:
        waits = [f"{seconds:.1f} s for rank {rank}" for rank, seconds in _waits_by_peer(report)]
        title = f"has waited {_share(report)}"
        yield from _listing(title, waits, most) if waits else [title]


def _waits_by_peer(report: Report) -> list[tuple[int, float]]:
    waits = ((rank, peer["seconds_waited"]) for rank, peer in peers_in(report["stats"]))
    return sorted((one for one in waits if one[1] >= _LEAST_SHOWN_SECONDS), key=lambda one: -one[1])


def _share(report: Report) -> str:
    return f"{report['stats']['seconds_waited']:.1f} s of {report['age_seconds']:.1f} s"


def _listing(title: str, items: list[str], most: int | None, total: int = 0) -> Iterator[str]:
    if items:
        yield f"{title}:"
        yield from (f"  {item}" for item in items[:most])
    if (more := max(total, len(items)) - len(items[:most])) > 0:
        yield f"  and {more:,} more"


def _aim(report: Report, operation: Operation) -> str:
    if operation["kind"] == "collective":
        needed = [rank for ranks in awaited(report, operation) for rank in ranks]
        text = f"finish {operation['what']}{_group(report, operation)}"
        return f"{text}, which needs {_ranks(needed)}" if needed else text
    if operation["kind"] == "accept":
        return "accept a client"
    if operation["group"] == group_name(PUBLICATION_CONTEXT):
        verb = "send {} to" if operation["kind"] == "send" else "receive {} from"
        return f"{verb.format('a published version')} rank {operation['peer']}"
    verb = "send to" if operation["kind"] == "send" else "receive from"
    text = f"{verb} {_address(report, operation)}"
    if operation["what"]:
        text += f": {_contents(operation)}"
    return text + " (under way)" * operation["under_way"]


def _message(report: Report, message: Envelope) -> str:
    if message["of_collective"]:
        return f"from rank {message['peer']}{_group(report, message)}: part of a collective"
    return f"from {_address(report, message)}: {_contents(message)}"


def _address(report: Report, envelope: Envelope) -> str:
    peer = "any rank" if envelope["peer"] is None else f"rank {envelope['peer']}"
    tag = "any tag" if envelope["tag"] is None else f"tag {envelope['tag']}"
    return f"{peer} on {tag}{_group(report, envelope)}"


def _group(report: Report, envelope: Envelope) -> str:
    if envelope["group"] is None:
        return ""
    members = report["groups"].get(envelope["group"])
    if report["is_server"] and members == [0]:
        return " in a group"
    if members == [*range(report["size"])] and _is_alone_of_its_size(report, envelope["group"]):
        return ""  # As torch's default group, which stands for the job.
    return f" in the group {members}" if members else " in a group that it has not made"


def _is_alone_of_its_size(report: Report, group: str) -> bool:
    """Whether no other group in the report could be taken for it, nor the job itself."""
    others = {one["group"] for one in (*report["operations"], *report["unmatched"])} - {group}
    sizes = {len(report["groups"].get(one) or ()) if one else 0 for one in others}
    return not sizes & {0, report["size"]}


def _contents(envelope: Envelope) -> str:
    return envelope["what"] + f", {size_text(envelope['nbytes'])}" * (envelope["nbytes"] > 0)


def _traffic(report: Report) -> Iterator[str]:
    # A server's clients that have gone come last.
    peers = peers_in(report["stats"])
    for rank, peer in sorted(peers, key=lambda one: report["is_server"] and one[1]["lost"]):
        if peer["messages_sent"] or peer["messages_received"]:
            sent, received = (
                f"{_count(peer[f'messages_{way}'], 'message')} ({size_text(peer[f'bytes_{way}'])})"
                for way in ("sent", "received")
            )
            yield f"rank {rank} by {peer['transport']}: sent {sent}, received {received}"


def _slow(slow: Slow, ranks: Sequence[Rank], most: int | None) -> Iterator[str]:
    reports = {rank.rank: rank.report for rank in ranks if rank.job == slow.job and rank.report}
    if slow.certain:
        yield f"Slow rank in job {slow.job}: rank {slow.rank}"
        yield f"  rank {slow.rank} has waited {_share(reports[slow.rank])}"
    else:
        yield f"Possibly slow rank in job {slow.job}: rank {slow.rank}"
        yield f"  rank {slow.rank} gave no report here, and may be waiting for another"
    held = []
    for rank in slow.holds_up:
        waits = _waits_by_peer(reports[rank])
        longest = f", longest for rank {waits[0][0]}" if waits else ""
        held.append(f"rank {rank} has waited {_share(reports[rank])}{longest}")
    yield from (f"  {line}" for line in _listing("it holds up", held, most))


def _cycle(cycle: Cycle) -> Iterator[str]:
    ring = " -> ".join(f"rank {step.report['rank']}" for step in [*cycle.steps, cycle.steps[0]])
    jobs = list(dict.fromkeys(step.report["job"] for step in cycle.steps))
    title = "Deadlock" if cycle.certain else "Possible deadlock"
    yield f"{title} in job{'s' * (len(jobs) > 1)} {' and '.join(jobs)}: {ring}"
    for step in cycle.steps:
        report = step.report
        which = f" of {report['name']!r}" * (len(jobs) > 1)
        yield f"  rank {report['rank']}{which} waits to {_aim(report, step.operation)}"
    if not cycle.certain:
        yield "  Another thread of these processes could still end it."


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
