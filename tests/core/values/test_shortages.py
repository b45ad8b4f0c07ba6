"""Each of Python's allocations fails in turn while a value is captured, given away and rebuilt."""

import sys

import numpy as np
from support.ranks import ranks

from tensorwire import lowlevel

ALLOCATIONS = 120


def runs_short(number, call):
    import _testcapi

    _testcapi.set_nomemory(number, number + 1)
    try:
        call()
    except MemoryError:
        return True
    finally:
        _testcapi.remove_mem_hooks()
    return False


def is_given_away(comm, array):
    try:
        comm.sendrecv(array, 0, 0, 1)
    except ValueError:
        return True
    return False


@ranks(1, paths=["shm"])
def test_a_shortage_gives_nothing_away_holds_nothing_and_loses_nothing(comm):
    def attempt(number):
        matrix = np.ones((6, 6))
        leaves = [matrix[:, 0], matrix[:3, 2::2], np.ones(3, ">f4")]
        references = [*map(sys.getrefcount, leaves)]
        send_failed = runs_short(number, lambda: comm.send(leaves, 0, copy=False))
        assert [*map(sys.getrefcount, leaves)] == references
        assert [is_given_away(comm, leaf) for leaf in leaves] == [not send_failed] * 3
        assert (comm.probe(0) is None) == send_failed
        if send_failed:
            comm.send(leaves, 0)
        got = [None]
        receive_failed = runs_short(number, lambda: got.__setitem__(0, comm.recv(0)))
        assert [leaf.sum() for leaf in (comm.recv(0) if receive_failed else got[0])] == [6, 6, 3]
        return send_failed, receive_failed

    assert attempt(10**6) == (False, False)  # This one does the imports.
    sends, receives = zip(*map(attempt, range(ALLOCATIONS)), strict=True)
    assert any(sends) and any(receives) and not sends[-1] and not receives[-1]


@ranks(1, paths=["shm"])
def test_a_shortage_while_numpy_hashes_a_dtype_is_a_memory_error(comm):
    def fails(number):
        dtype = np.dtype(">f4")  # A new one, which has not been hashed.
        failed = runs_short(number, lambda: lowlevel.dtype_name(dtype))
        assert lowlevel.dtype_name(dtype) == ">f4"
        return failed

    # Again, since it takes a wrong hash that is already in the cache.
    for _ in range(3):
        assert any([*map(fails, range(10))])
