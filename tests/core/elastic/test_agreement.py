"""The seeded simulation: a rank is killed or cut off at every step of a regroup.

`EFFORT=n` runs n times as many seeds.
"""

import itertools
import os
import random

import pytest
from support.regroup_simulation import Job

from tensorwire._comm.regroup.agreement import Verdict

pytestmark = pytest.mark.slow

SEEDS = range(2 * int(os.environ.get("EFFORT", "1")))
CAUSES = ["none", "death", "newcomer"]


def at_every_step(size, cause, fault, **options):
    """Yield finished jobs, in which `fault(job, victim, dice)` struck each rank at each step."""
    for seed in SEEDS:
        dice = random.Random(seed)
        first = dice.randrange(size)
        applicants = {first: ("newcomer",)} if cause == "newcomer" else {}
        before = [(0, lambda job, first=first: job.kill(first))] * (cause == "death")
        steps = Job(seed, size, applicants=applicants, **options).run(before).steps
        for step, victim in itertools.product(range(steps + 1), range(size)):
            job = Job(seed, size, applicants=applicants, **options)
            job.story = f"seed {seed}, rank {victim} at step {step}"
            job.dead_before = {first} if before else set()
            yield job.run([*before, *fault(step, victim, dice, size)])


def killing(count):
    def fault(step, victim, dice, size):
        for one in [victim, *dice.sample(range(size), count - 1)]:
            yield step, lambda job, one=one: job.kill(one)
            step += dice.choice([0, 1, 3, dice.randrange(40)])

    return fault


def cutting_off(step, victim, dice, size):
    side = {victim, *dice.sample(range(size), dice.randrange(2))}
    for pair in itertools.product(side, set(range(size)) - side):
        yield step + dice.choice([0, 0, dice.randrange(20)]), lambda job, pair=pair: job.cut(*pair)


def cutting_one_link(step, victim, dice, size):
    other = dice.choice([rank for rank in range(size) if rank != victim])
    yield step, lambda job: job.cut(victim, other)


def anything(step, victim, dice, size):
    for _ in range(dice.randint(2, 4)):
        yield from dice.choice([killing(1), cutting_one_link, cutting_one_link])(
            step, victim, dice, size
        )
        step, victim = step + dice.randrange(25), dice.randrange(size)


def outcomes_of(job):
    """Of all that ended, also those that were killed afterwards."""
    assert all(one.outcome or one.is_dead for one in job.ranks), f"{job.story}: a call never ends"
    for one in job.ranks:
        if isinstance(one.outcome, Verdict):
            assert one.rank in one.outcome.survivors, job.story
            assert not job.dead_before & {*one.outcome.survivors}, job.story
        assert not (job.dead_before and one.outcome == "unchanged"), job.story
    return {one.rank: one.outcome for one in job.ranks if one.outcome}


def changes_among(outcomes):
    return {one for one in outcomes.values() if isinstance(one, Verdict) and not one.unmet_size}


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("shares_memory", [True, False])
@pytest.mark.parametrize(
    ("size", "deaths", "min_size"), [(2, 1, 1), (3, 2, 1), (4, 1, 3), (4, 3, 1)]
)
def test_whoever_dies_all_get_one_result_and_no_live_rank_is_dropped(
    size, deaths, min_size, shares_memory, cause
):
    seen, options = set(), {"shares_memory": shares_memory, "min_size": min_size}
    for job in at_every_step(size, cause, killing(deaths), **options):
        outcomes = {*outcomes_of(job).values()}
        refusals = {one for one in outcomes if isinstance(one, Verdict) and one.unmet_size}
        assert len(outcomes) <= 1 or outcomes == refusals, job.story
        assert "left out" not in outcomes, job.story
        for verdict in outcomes - refusals - {"unchanged"}:
            assert len(verdict.survivors) + len(verdict.newcomers) >= min_size, job.story
        seen |= outcomes
    assert len(seen) > 1 or (size, cause) == (2, "death")


@pytest.mark.parametrize("cause", ["none", "newcomer"])
@pytest.mark.parametrize("size", [3, 4])
def test_of_two_that_lose_each_other_only_the_younger_goes(size, cause):
    left_out = 0
    for job in at_every_step(size, cause, cutting_one_link):
        outcomes = outcomes_of(job)
        gone = [rank for rank, outcome in outcomes.items() if outcome == "left out"]
        assert len({*outcomes.values()} - {"left out"}) == 1, job.story
        assert len(gone) <= 1 and gone != [0], job.story
        left_out += len(gone)
    assert left_out


@pytest.mark.parametrize("cause", ["none", "death"])
@pytest.mark.parametrize("fault", [cutting_off, anything])
def test_with_a_majority_for_min_size_there_is_one_new_membership_at_most(fault, cause):
    changed = 0
    for job in at_every_step(5, cause, fault, min_size=3):
        changes = changes_among(outcomes_of(job))
        assert len(changes) <= 1, job.story
        changed += len(changes)
    assert changed


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("fault", [cutting_off, anything])
@pytest.mark.parametrize("min_size", [1, 3])
def test_ranks_that_keep_their_link_never_differ(min_size, fault, cause):
    compared = 0
    for job in at_every_step(4, cause, fault, min_size=min_size):
        outcomes = outcomes_of(job)
        for one, other in job.wires.keys() - job.ended:
            refused = all(getattr(outcomes[rank], "unmet_size", 0) for rank in (one, other))
            assert refused or outcomes[one] == outcomes[other], job.story
            compared += 1
    assert compared
