"""Partitions near the real host limits. They take a minute, so they run side by side."""

import time

import numpy as np
import pytest
from support.children import DEADLINE, hear, tell
from support.meshes import in_thread

import tensorwire as tw

pytestmark = pytest.mark.long_partitions


def swap_when_told():
    with tw.init() as comm:
        tell()
        hear()
        data, peer = np.arange(1 << 20), 1 - comm.rank
        try:
            assert np.array_equal(comm.sendrecv(data, peer, peer), data)
        except tw.PeerLostError as error:
            return str(error)
        return "intact"


def outcomes_of_partition(net, limit, seconds):
    ranks = net.job(swap_when_told, net.hosts, env={"TENSORWIRE_HOST_TIMEOUT": limit})
    for each in ranks:
        each.hear()
    net.partition(*net.hosts)
    for each in ranks:
        each.tell()
    time.sleep(seconds)
    net.heal()
    return [each.result() for each in ranks]


def test_the_limit_decides_and_not_the_kernel(network):
    # With a limit of 59 s, retransmissions at the default limit's pace would run out after 40 s.
    cases = [("", 22, "intact"), ("", 40, "has not answered for 3"), (59, 45, "intact")]
    runs = [in_thread(outcomes_of_partition, network(2), *case[:2]) for case in cases]
    for run, (*_, expected) in zip(runs, cases, strict=True):
        outcomes = run.result(2 * DEADLINE)
        assert all(expected in outcome for outcome in outcomes), outcomes
