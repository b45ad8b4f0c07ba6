"""The chaos tests at length: `make soak`, with SEED, FAULTS, MESSAGES and ELASTIC_FAULTS."""

import os

import pytest
from system.chaos.conductor import run_chaos
from system.chaos.cycles import check_cycles
from system.chaos.elastic.conductor import run_elastic_chaos

pytestmark = pytest.mark.soak


@pytest.mark.timeout(0)  # Every step has a deadline of its own.
def test_soak(tmp_path):
    seed = int(os.environ.get("SEED", 2))
    faults = int(os.environ.get("FAULTS", 5000))
    messages = int(os.environ.get("MESSAGES", 50_000_000))
    run_chaos(tmp_path, seed, faults, messages)


@pytest.mark.timeout(0)
def test_elastic_soak(tmp_path):
    seed = int(os.environ.get("SEED", 2))
    run_elastic_chaos(tmp_path, seed, int(os.environ.get("ELASTIC_FAULTS", 1000)))


@pytest.mark.timeout(0)
def test_a_thousand_joins_and_closes(tmp_path):
    check_cycles(tmp_path, 1000)
