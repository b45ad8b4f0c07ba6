"""Receives from ANY keep each sender's order when another sender withdraws or dies."""

import time

import pytest
from support.children import DEADLINE, wait_until
from support.ranks import LARGE, NO_BUDGET, pattern, ranks

import tensorwire as tw


def pair_with_a_stopped_offer(comm):
    """Rank 0 posts two receives. The first meets rank 1's offer, and the second rank 2's 1."""
    wait_until(lambda: comm.probe(1))
    with comm.side.stopped(1):
        requests = [comm.irecv(), comm.irecv()]
        comm.side.tell(2)
        assert tw.wait_any(requests).wait() == 1
        comm.side.kill(1)
    return requests


def offer_or_count(comm):
    if comm.rank == 1:
        comm.isend(pattern(LARGE), 0)
        time.sleep(DEADLINE)
    comm.side.hear(0)
    comm.send(1, 0)
    comm.send(2, 0)


@ranks(3, paths=("tcp",), env=NO_BUDGET, killed=(1,))
def test_an_offer_that_is_never_confirmed_has_no_effect(comm):
    if comm.rank != 0:
        return offer_or_count(comm)
    assert tw.wait_all(pair_with_a_stopped_offer(comm)) == [1, 2]


@ranks(3, paths=("shm-no-attach",), env=NO_BUDGET, killed=(1,))
def test_a_receive_that_was_overtaken_fails_with_its_sender(comm):
    if comm.rank != 0:
        return offer_or_count(comm)
    first, _ = pair_with_a_stopped_offer(comm)
    with pytest.raises(tw.PeerLostError, match="any rank on tag 0: rank 1 was lost"):
        first.wait()
    assert comm.recv() == 2
