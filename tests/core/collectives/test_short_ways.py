"""Barriers that skip the queue, and all-to-alls in pieces, notice what the long way would."""

import numpy as np
import pytest
from support.ranks import ranks

import tensorwire as tw
from tensorwire._comm.collectives.steps import POST_BYTES


@ranks(3)
def test_nobody_leaves_a_barrier_early_whichever_form_the_others_use(comm):
    for number in range(500):
        for peer in range(comm.size):
            comm.send(number, peer)
        if number % 7 == comm.rank:
            comm.ibarrier().wait()
        else:
            comm.barrier()
        # What a rank sent before the barrier came ahead of its signal.
        for peer in range(comm.size):
            assert comm.probe(peer) is not None
            assert comm.recv(peer) == number


@ranks(2)
def test_a_repeated_barrier_notices_another_call(comm):
    for _ in range(100):
        comm.barrier()
    with pytest.raises(tw.MismatchError, match=r"barrier\(\)"):
        comm.barrier() if comm.rank else comm.all_reduce(np.ones(1))


@pytest.mark.parametrize(("sent", "expected"), [(2, 1), (1, 2), (1, 0), (0, 1)])
@ranks(2)
def test_parts_that_differ_by_whole_pieces_do_not_fit(comm, sent, expected):
    def parts(pieces_for_the_other):
        sizes = {comm.rank: 1, 1 - comm.rank: pieces_for_the_other * POST_BYTES}
        return [np.zeros(sizes[rank], np.uint8) for rank in range(2)]

    with pytest.raises(tw.MismatchError):
        comm.all_to_all_into(parts(expected), parts(sent))
