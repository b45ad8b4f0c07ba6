"""`lowlevel.copy_tree`, and the group that it keeps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.interrupts import every_interrupt
from support.ranks import LARGE, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire.lowlevel import copy_tree


@ranks(2, paths=["shm"])
def test_copies_on_one_rank_leave_the_numbering_of_groups_alone(comm):
    for _ in range(3 * comm.rank):
        assert copy_tree([1], comm) == [1]
    assert comm.group([0, 1]).all_gather(comm.rank) == [0, 1]


@ranks(1, paths=["shm"])
def test_threads_get_their_own_copies_and_leave_one_group(comm):
    before = len(comm._groups())
    with ThreadPoolExecutor(4) as pool:
        copies = pool.map(lambda n: copy_tree(np.full(100_000, n), comm), range(100))
        assert [copy[-1] for copy in copies] == [*range(100)]
    assert len(comm._groups()) == before + 1


@ranks(1, paths=["shm"])
def test_a_copy_that_fails_leaves_nothing_behind(comm):
    before, value = len(comm._groups()), [pattern(LARGE)]
    for out in None, [np.empty(LARGE, np.uint8)]:
        for interrupt in every_interrupt():
            with interrupt:
                copy_tree(value, comm, out)
            assert copy_tree("next", comm) == "next", interrupt
        assert is_pattern(copy_tree(value, comm, out)[0], LARGE)
    with pytest.raises(tw.MismatchError):
        copy_tree(value, comm, [np.empty(3)])
    assert len(comm._groups()) == before and comm._unmatched()[1] == comm._pending()[1] == 0


@ranks(1, paths=["shm"])
def test_closing_frees_the_kept_group_and_refuses_more_copies(comm):
    before = len(comm._groups())
    with comm.group([0]) as group:
        copy_tree(1, group)
    with pytest.raises(tw.ClosedError):
        copy_tree(1, group)
    assert len(comm._groups()) == before
