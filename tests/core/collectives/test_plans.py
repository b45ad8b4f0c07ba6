"""The plans alone, in a simulator that has any number of hosts and forgives nothing."""

import random

import numpy as np
import pytest
from support.collective_cases import FORMS, Case, is_same
from support.plans import Fault, Job, Recorded, recording, simulate
from support.ranks import KIB, MIB

from tensorwire._comm.collectives import broadcasts, movement, reduction, scans
from tensorwire._comm.collectives.parts import Cut
from tensorwire._comm.collectives.placement import Placement, numbered
from tensorwire._comm.collectives.steps import (
    WAIT,
    WAIT_NEAR,
    Span,
    borrow,
    copy,
    lend,
    recv,
    send,
)
from tensorwire._comm.collectives.trees.planning import Section, plan_for
from tensorwire._core import SCRATCH

# Each host's number of ranks.
LAYOUTS = [(1,), (2,), (3,), (5,), (9,), (1, 1), (1, 1, 1), (2, 2), (3, 1), (1, 4, 2), (3, 3, 3)]
LAYOUTS += [(2, 3, 2, 4), (1,) * 7, (2, 1, 1, 1, 2), (9, 10)]
# On both sides of each point where an algorithm changes.
NBYTES = [0, 1, 100, 5 * KIB, 20 * KIB, 32 * KIB - 8, 33 * KIB, 100 * KIB, 256 * KIB, 700 * KIB]
CLUSTER = tuple(rank // 8 for rank in range(1024))


def hosts_of(layout, dice):
    hosts = [host for host, count in enumerate(layout) for _ in range(count)]
    return dice.sample(hosts, len(hosts)) if dice.random() < 0.7 else hosts


def check(hosts, case, seed=0):
    arguments, expected = zip(*map(case.call, range(case.size)), strict=True)
    try:
        job = simulate(hosts, case.method, arguments, seed)
        assert is_same(job.results, [*expected])
    except AssertionError as error:
        raise AssertionError(f"{case} on {hosts}, with seed {seed}") from error
    return job


def check_drawn(form, seed, layouts, sizes):
    dice = random.Random(f"{form} {seed}")
    for layout in layouts:
        hosts = hosts_of(layout, dice)
        check(hosts, Case.draw(dice, form, len(hosts), dice.choice(sizes)), dice.random())


@pytest.mark.parametrize("form", FORMS)
def test_results_are_right_on_any_hosts(form):
    check_drawn(form, 0, LAYOUTS, NBYTES[:7])
    check_drawn(form, 1, LAYOUTS[:-1], NBYTES[6:])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_results_are_right_in_many_more_cases_and_with_full_pipelines(form):
    check_drawn(form, 2, LAYOUTS * 2, NBYTES)
    check_drawn(form, 3, [(3,), (1, 1, 1), (2, 2), (3, 1, 2)], [3 * MIB])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_tree_has_its_dtypes_combined_and_its_numbers_gathered(layout):
    dice = random.Random(str(layout))
    for dtypes in [], ["float16"], ["float16", "float32", "float64"], ["float32", "float64"]:
        hosts, has_numbers = hosts_of(layout, dice), not dtypes or dice.random() < 0.7
        size, sections, end = len(hosts), [], 0
        for dtype in dtypes:
            nbytes = dice.choice([8, 104, 20 * KIB, 200 * KIB])
            sections.append(Section(dtype, np.dtype(dtype).itemsize, Span(0, end, nbytes)))
            end += nbytes

        def holding(value, sections=sections):
            parts = [np.full(s.span.nbytes // s.itemsize, value, s.dtype) for s in sections]
            return np.frombuffer(bytearray().join(parts), "u1")

        planned = []
        with recording():
            for rank in range(size):
                plan = plan_for(
                    Placement(rank, numbered(hosts)), "", "mean", sections, has_numbers, ""
                )
                planned.append((plan, (holding(2 * rank), np.array([rank])), list))
        job = Job(numbered(hosts), planned, dice.random())
        assert all(np.array_equal(x, holding(size - 1)) for _, (x, _), _ in planned)
        assert job.results == [[*range(size * has_numbers)]] * size


@pytest.mark.parametrize("layout", [(3,), (9,), (1,) * 5, (3, 1, 2), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("count", [50, 3000, 50_001])
def test_a_sum_has_the_same_bits_on_every_rank_and_in_every_order(layout, count):
    hosts = hosts_of(layout, random.Random(count))
    terms = np.random.default_rng(count).normal(size=(len(hosts), count)).astype("f4")

    def results(method, seed, *more):
        job = simulate(hosts, method, [(term.copy(), *more) for term in terms], seed)
        return [result.tobytes() for result in job.results]

    [total] = {bits for seed in range(3) for bits in results("all_reduce", seed, "sum")}
    assert np.allclose(np.frombuffer(total, "f4"), terms.sum(0), atol=1e-4)
    for method, *more in ("reduce", 1, "sum"), ("reduce_scatter", "sum"), ("scan", "sum", False):
        assert results(method, 0, *more) == results(method, 1, *more)


@pytest.mark.parametrize("layout", [(3,), (9,), (1,) * 6, (3, 1, 2)], ids=str)
def test_no_rank_can_leave_a_barrier_that_another_has_not_entered(layout):
    hosts = tuple(host for host, count in enumerate(layout) for _ in range(count))
    with recording():
        plans = [movement.barrier(Placement(rank, hosts)) for rank in range(len(hosts))]
    for absent in range(len(hosts)):
        never = plans[absent]._replace(phases=[(1, [recv(absent, Span(SCRATCH)), WAIT])])
        planned = [(never if plan is plans[absent] else plan, (), list) for plan in plans]
        with pytest.raises(Fault) as caught:
            Job(hosts, planned)
        assert str(caught.value) == f"deadlock of ranks {[*range(len(hosts))]}"


def least_sent(form, layout, nbytes):
    """What the busiest host must send under any algorithm."""
    hosts, shares = len(layout), [nbytes * count / sum(layout) for count in layout]
    if form == "all_reduce":
        return 2 * nbytes * (hosts - 1) / hosts
    if form.startswith("reduce_scatter"):
        return nbytes - min(shares)
    if form.startswith("all_gather"):
        return max(*shares, nbytes * (hosts - 1) / hosts)
    return nbytes


def traffic(form, layout):
    hosts = hosts_of(layout, random.Random(form))
    case = Case(form, len(hosts), MIB // 4, root=len(hosts) // 2)
    return check(hosts, case), 4 * case.count


EQUAL, UNEQUAL = [(2, 2), (1,) * 5, (3, 3, 3, 3)], [(3, 1), (4, 1, 1), (2, 3, 2, 4)]
GATHERS = ["all_gather", "all_gather_into"]
OTHERS = ["all_reduce", "reduce", "reduce_scatter", "broadcast", "broadcast_into", "broadcast_tree"]


@pytest.mark.parametrize("form", OTHERS + GATHERS)
def test_the_busiest_host_sends_little_more_than_it_must(form):
    for layout in EQUAL if form in GATHERS else EQUAL + UNEQUAL:
        job, nbytes = traffic(form, layout)
        assert max(job.sent.values()) <= 1.1 * least_sent(form, layout, nbytes), layout


@pytest.mark.parametrize("layout", [(4, 1, 1), (8, 1, 1, 1), (2, 3, 2, 4)], ids=str)
def test_small_hosts_relieve_a_large_one_in_an_all_gather(layout):
    job, nbytes = traffic("all_gather_into", layout)
    assert max(job.sent.values()) <= 1.1 * least_sent("all_gather_into", layout, nbytes)


@pytest.mark.parametrize("form", GATHERS)
def test_a_gathered_part_crosses_to_each_of_unequal_hosts_once(form):
    for layout in UNEQUAL:
        job, nbytes = traffic(form, layout)
        assert job.received.total() <= nbytes * (len(layout) - 1), layout


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("count", [100, MIB // 4])
def test_a_scan_crosses_once_between_hosts_of_consecutive_ranks(count, exclusive):
    hosts = (0, 0, 0, 0, 1, 1, 1)
    terms = np.arange(len(hosts) * count, dtype="i4").reshape(len(hosts), count)
    job = simulate(hosts, "scan", [(term.copy(), "sum", exclusive) for term in terms], 0)
    assert np.array_equal(job.results, terms.cumsum(0) - exclusive * terms)
    assert job.sent.total() == terms[0].nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["barrier", "all_reduce", "reduce", "broadcast", "broadcast_into", "scan"]
)
def test_rounds_for_small_data_grow_with_the_logarithm(form):
    for doublings in 1, 4, 7:
        hosts = CLUSTER[: 8 << doublings]
        job = check(hosts, Case(form, len(hosts), 16, root=11))
        assert job.rounds <= doublings + (4 if form == "scan" else 3)


def plans_for(rank, hosts, count):
    """Of the collectives that work in pieces, for `count` elements in all."""
    place, size = Placement(rank, hosts), len(hosts)
    whole, part = ("float16", (count,), 2), ("float16", (count // size,), 2)
    parts = Cut("float16", 2, (count // size,) * size, True)
    with recording():
        return {
            "all_reduce": reduction.all_reduce(place, whole, "mean"),
            "reduce": reduction.reduce(place, 11, whole, "mean"),
            "reduce_scatter": reduction.reduce_scatter(place, part, parts, "mean"),
            "scan": scans.scan(place, whole, "mean", True),
            "broadcast": broadcasts.of_value(place, 11, False),
            "broadcast_into": broadcasts.of_array(place, 11, whole),
            "all_gather": movement.all_gather(place),
            "all_gather_into": movement.all_gather_into(place, part, parts),
        }


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 11, 1023])
@pytest.mark.parametrize("count", [10**9 + 7, 10**12 + 7])
def test_scratch_memory_and_planning_stay_bounded_for_huge_arrays(rank, count):
    for name, plan in plans_for(rank, CLUSTER, count).items():
        assert plan.scratch_bytes < 16 * MIB, name
        assert len(plan.steps) < 32 * len(CLUSTER), name


@pytest.mark.parametrize("longest", [10**4, 10**7, 10**10])
def test_parts_that_all_differ_in_size_take_few_phases(longest):
    hosts = CLUSTER[:128]
    counts = tuple(random.Random(0).sample(range(longest), len(hosts)))
    arguments = Placement(11, hosts), ("float32", (counts[11],), 4), Cut("float32", 4, counts, True)
    with recording():
        assert len(movement.all_gather_into(*arguments).phases) <= 24
        assert len(reduction.reduce_scatter(*arguments, "sum").phases) <= 24


@pytest.mark.parametrize("form", ["reduce_scatter_into", "all_gather_into"])
@pytest.mark.parametrize("layout", [(1,) * 10, (4, 1, 5)], ids=str)
def test_results_are_right_for_large_parts_that_all_differ_in_size(form, layout):
    hosts = hosts_of(layout, random.Random(form))
    for seed in 1, 2:
        check(hosts, Case(form, 10, MIB + 3, op="mean", uneven=True, seed=seed), seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reduce_scatter", "all_gather", "all_gather_into"])
def test_small_parts_take_a_few_waits_among_many_ranks(name):
    plan = plans_for(11, CLUSTER, 4 * len(CLUSTER))[name]
    waits = (
        repeats * (steps.count(WAIT) + steps.count(WAIT_NEAR)) for repeats, steps in plan.phases
    )
    assert sum(waits) <= 4


X, Y, SLOT = Span(0, 0, 8), Span(0, 8, 8), Span(SCRATCH, 0, 8)
# What the simulator must say, and the steps of two ranks on different hosts.
BAD_PLANS = [
    ("deadlock", [send(1, X), WAIT, recv(1, Y)], [send(0, X), WAIT, recv(0, Y)]),
    ("deadlock", [send(1, X), send(1, X)], [recv(0, X)]),
    ("left over", [send(1, Span(SCRATCH))], []),
    ("8 bytes for 4", [send(1, X)], [recv(0, X.part(0, 4))]),
    ("unfinished", [send(1, X), copy(X, Y)], [recv(0, X)]),
    ("unfinished", [send(1, X)], [recv(0, X), WAIT_NEAR, copy(Y, X)]),
    ("changes what is lent", [lend(1, X), WAIT, copy(X, Y), send(1, Y)], [recv(0, X), recv(0, Y)]),
    ("before the next wait", [lend(1, X)], [borrow(0, SLOT), WAIT, WAIT, copy(X, SLOT)]),
    ("twice", [lend(1, X)], [borrow(0, SLOT), WAIT, copy(X, SLOT), copy(Y, SLOT)]),
]


@pytest.mark.parametrize(("fault", "first", "second"), BAD_PLANS)
def test_the_simulator_refuses_a_bad_plan(fault, first, second):
    plans = [Recorded("call", "w", [(1, steps)], 8) for steps in (first, second)]
    with pytest.raises(Fault, match=fault):
        Job((0, 1), [(plan, [np.zeros(2)], list) for plan in plans])
