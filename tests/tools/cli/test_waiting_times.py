"""How long each rank has waited for each other, and the slow rank that `status` names by it.

A rank is held back until the others' counters say enough, whatever the machine's speed.
"""

import re
import threading
import time

import numpy as np
import pytest
from support.children import DEADLINE, wait_until
from support.ranks import LARGE, NO_BUDGET, in_thread, pattern, ranks
from support.status import status, status_json

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire._comm.observe.slowness import slow_ranks

LONG = 0.15


def waits(comm):
    stats = comm.stats()
    return stats["seconds_waited"], [peer["seconds_waited"] for peer in stats["peers"]]


def elsewhere(comm):
    request, done = comm.irecv(1), threading.Event()
    lowlevel.call_when_done(request, done.set)
    waiting = lowlevel.Waiting([request])
    done.wait(DEADLINE)
    waiting.end()


def send(comm):
    comm.send(1, 0)


# What rank 0 waits in, what rank 1 does in the end, and for whom the time counts.
CALLS = {
    "recv": (lambda comm: comm.recv(1), send, [1]),
    "send": (lambda comm: comm.send(pattern(LARGE), 1), lambda comm: comm.recv(0), [1]),
    "wait": (lambda comm: comm.irecv(1).wait(), send, [1]),
    "wait_all": (lambda comm: tw.wait_all([comm.irecv(1), comm.isend(1, 2)]), send, [1]),
    "wait_any": (lambda comm: tw.wait_any([comm.irecv(1), comm.irecv(2)]), send, [1, 2]),
    "any rank": (lambda comm: comm.recv(), send, [1, 2]),
    "probe": (lambda comm: comm.probe(1, timeout=DEADLINE), send, [1]),
    "probe of any rank": (lambda comm: comm.probe(timeout=DEADLINE), send, [1, 2]),
    "a group": (lambda comm: comm.group([1, 0]).barrier(),) * 2 + ([1],),
    "elsewhere": (elsewhere, send, [1]),
}


@pytest.mark.parametrize("case", CALLS)
@ranks(3, paths=["shm", "tcp"], env=NO_BUDGET)
def test_a_wait_counts_for_its_peers_while_it_lasts_and_no_longer(comm, case):
    wait, answer, peers = CALLS[case]
    if comm.rank == 0:
        began, (before, _) = time.monotonic(), waits(comm)
        call = in_thread(wait, comm)
        wait_until(lambda: min(waits(comm)[0], *[waits(comm)[1][one] for one in peers], 9) > LONG)
        comm.side.tell(1)
        call.result(DEADLINE)
        total, each = waits(comm)
        assert max(each) <= total <= before + time.monotonic() - began
        assert [rank for rank, seconds in enumerate(each) if seconds > 0] == peers
        assert waits(comm) == (total, each)
        assert waits(comm.group([2, 1, 0]))[1] == each[::-1]
    elif comm.rank == 1:
        comm.side.hear(0)
        answer(comm)


@ranks(3, paths=["shm"])
def test_threads_that_wait_together_count_once_and_each_peer_stops_by_itself(comm):
    if comm.rank > 0:
        comm.side.hear(0)
        comm.send(1, 0, 1), comm.send(1, 0, 2)
        return
    began = time.monotonic()
    both = in_thread(tw.wait_all, [comm.irecv(1, 1), comm.irecv(2, 1)])
    other = in_thread(comm.recv, 2, 2)
    wait_until(lambda: min(waits(comm)[1][1:]) > LONG)
    comm.side.tell(1)
    comm.recv(1, 2)
    _, (_, one, two) = waits(comm)
    wait_until(lambda: waits(comm)[1][2] > two + LONG)
    total, each = waits(comm)
    assert each[1] == one and each[2] <= total <= time.monotonic() - began
    comm.side.tell(2)
    both.result(DEADLINE), other.result(DEADLINE)


@ranks(2, paths=["shm"])
def test_a_wait_across_communicators_counts_in_each(comm):
    with comm.side.join("other") as other:
        if comm.rank == 0:
            call = in_thread(tw.wait_all, [comm.irecv(1), other.irecv(1)])
            wait_until(lambda: min(waits(comm)[1][1], waits(other)[1][1]) > LONG)
            comm.side.tell(1)
            call.result(DEADLINE)
        else:
            comm.side.hear(0)
            send(comm), send(other)


@ranks(2, paths=["shm"])
def test_a_request_that_nobody_waits_for_counts_for_nothing(comm):
    request = comm.irecv(1 - comm.rank)
    lowlevel.Waiting([request])  # Freed at once.
    before = waits(comm)
    comm.side.meet()
    assert waits(comm) == before and not request.done()
    with pytest.raises(TypeError, match="requests"):
        lowlevel.Waiting([request, 1])


@pytest.mark.slow
@pytest.mark.parametrize("call", ["all_reduce", "barrier", "scan"])
@ranks(6, paths=["shm", "tcp"])
def test_the_slow_rank_of_collectives_is_named_also_by_those_that_wait_through_others(comm, call):
    slow = 0 if call == "scan" else 4
    comm.side.meet()  # `status` finds a rank only once its `init` is over.
    if comm.rank == slow:
        pid = comm.side.pids[1]

        def is_far_behind():
            reports = [one["report"] for one in status_json("--job", pid)["ranks"]]
            seconds = sorted(one["stats"]["seconds_waited"] for one in reports)
            return seconds[1] > seconds[0] + 0.5 * max(one["age_seconds"] for one in reports) + 0.2

        wait_until(is_far_behind)
        answer, others = status_json("--job", pid), sorted({*range(6)} - {slow})
        job = answer["ranks"][0]["job"]
        assert answer["slow"] == [{"job": job, "rank": slow, "holds_up": others, "certain": True}]
        text = status("--job", pid)
        assert f"\n\nSlow rank in job {job}: rank {slow}\n" in text
        assert re.search(rf"has waited \S+ s of \S+ s:\n(.*\n)*? +\S+ s for rank {slow}\n", text)
        if comm.side.path == "tcp":
            peers = [answer["ranks"][rank]["report"]["stats"]["peers"] for rank in others]
            assert any(one[slow]["seconds_waited"] == 0 for one in peers)
    comm.barrier() if call == "barrier" else getattr(comm, call)(np.ones(8))


def job_of(size, **waited):
    """Reports after 100 s. Each rank has its total, and its seconds for some peers."""
    return [
        {
            "job": "a",
            "is_server": False,
            "rank": int(name[1:]),
            "process": name,
            "age_seconds": 100,
            "stats": {
                "seconds_waited": total,
                "peers": [
                    {"seconds_waited": each.get(peer, 0), "lost": each.get(peer, 0) == 99}
                    for peer in range(size)
                ],
            },
        }
        for name, (total, each) in waited.items()
    ]


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        (job_of(2, r0=(45, {1: 45}), r1=(50, {0: 50})), []),
        (job_of(3, r0=(45, {1: 45}), r1=(50, {0: 50}), r2=(0, {})), []),
        (job_of(3, r0=(80, {1: 80}), r1=(40, {2: 40}), r2=(1, {0: 1})), [(2, [0, 1], True)]),
        (
            job_of(3, r0=(80, {1: 80, 2: 78}), r1=(0, {}), r2=(2, {})),
            [(1, [0], True), (2, [0], True)],
        ),
        (job_of(3, r0=(80, {1: 80}), r1=(40, {2: 40})), [(2, [0, 1], False)]),
        (job_of(3, r0=(80, {1: 80}), r1=(4, {2: 4})), [(1, [0], True)]),
        (job_of(2, r0=(99, {1: 99})), []),
    ],
    ids=["even", "an idle rank", "a chain", "two", "unseen", "seen beside unseen", "lost"],
)
def test_which_ranks_count_as_slow(reports, expected):
    assert [(one.rank, one.holds_up, one.certain) for one in slow_ranks(reports)] == expected


@pytest.mark.parametrize(("age", "expected"), [(100, [("b", 2)]), (200, [("a", 1), ("b", 2)])])
def test_waits_in_another_communicator_excuse_a_rank_unless_they_may_be_older(age, expected):
    other = job_of(3, r1=(80, {2: 80}), r2=(0, {}))
    reports = job_of(2, r0=(80, {1: 80}), r1=(0, {}))
    reports += [one | {"job": "b", "age_seconds": age} for one in other]
    assert [(one.job, one.rank) for one in slow_ranks(reports)] == expected
