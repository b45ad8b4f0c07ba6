import pytest
from system.chaos.conductor import run_chaos
from system.chaos.cycles import check_cycles
from system.chaos.elastic.conductor import run_elastic_chaos


@pytest.mark.slow
def test_survivors_lose_nothing_through_faults_of_every_kind(tmp_path):
    run_chaos(tmp_path, seed=1, faults=50, messages=500_000)


@pytest.mark.slow
@pytest.mark.timeout(400)  # Every step has a deadline of its own, which explains more.
def test_an_elastic_job_outlives_faults_of_every_kind(tmp_path):
    run_elastic_chaos(tmp_path, seed=1, faults=75)


def test_joining_and_closing_leaves_nothing_behind(tmp_path):
    check_cycles(tmp_path, 100)
