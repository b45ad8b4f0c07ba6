"""The collectives that fill `out`. test_against_numpy.py tries their sizes, dtypes and strides."""

import numpy as np
import pytest
from support.ranks import ranks

import tensorwire as tw

SIZE = 3


@pytest.mark.parametrize("blocking", [True, False])
@ranks(SIZE, torch=True)
def test_one_array_is_cut_evenly_in_c_order(comm, blocking):
    import torch

    def call(name, out, *arguments):
        result = getattr(comm, name if blocking else f"i{name}")(out, *arguments)
        assert (result if blocking else result.wait()) is out
        return None if out is None else out.reshape(-1).tolist()

    rank, is_root = comm.rank, comm.rank == 1
    for make in np.array, torch.tensor:

        def blank(*shape, make=make):
            return make(np.zeros(shape, int))

        def whole(of, make=make):  # Two rows, so that no part is a row. Its strides are not C's.
            return make(np.arange(6).reshape(2, 3).T.copy() + 10 * of).T

        own, everyones = make([rank, -rank]), [0, 0, 1, -1, 2, -2]
        assert call("all_gather_into", blank(3, 2).T, own) == everyones
        gathered = call("gather_into", blank(6) if is_root else None, own, 1)
        assert gathered == (everyones if is_root else None)
        mine = [2 * rank, 2 * rank + 1]
        scattered = call("scatter_into", blank(2), whole(1) if is_root else None, 1)
        assert scattered == [10 + n for n in mine]
        swapped = call("all_to_all_into", blank(6), whole(rank))
        assert swapped == [10 * source + n for source in range(SIZE) for n in mine]
        assert call("reduce_scatter_into", blank(2), whole(rank)) == [30 + 3 * n for n in mine]
        assert call("reduce_scatter_into", blank(2), whole(rank), "max") == [20 + n for n in mine]


@ranks(SIZE)
def test_the_parts_in_a_list_may_differ_in_size(comm):
    out = tuple(np.zeros((rank, 2)) for rank in range(SIZE))
    assert comm.all_gather_into(out, np.full(2 * comm.rank, comm.rank + 0.5)) is out
    assert [part.tolist() for part in out] == [[[r + 0.5] * 2] * r for r in range(SIZE)]


@ranks(SIZE, paths=["shm"])
def test_a_bad_argument_counts_as_no_call(comm):
    x, whole, frozen = np.ones(2), np.zeros(6), np.zeros(6)
    frozen.flags.writeable = False
    for error, words, call, *arguments in [
        (ValueError, "7 elements cannot be cut", comm.all_gather_into, np.zeros(7), x),
        (ValueError, "each of 3 ranks, got 2", comm.all_gather_into, [x, x], x),
        (ValueError, "do not fit", comm.all_gather_into, np.zeros(6, "f4"), x),
        (ValueError, "do not fit", comm.iall_to_all_into, np.zeros(9), whole),
        (ValueError, "one dtype", comm.scatter_into, x, [x, x, np.ones(2, "f4")], comm.rank),
        (ValueError, "read-only", comm.gather_into, frozen, x, comm.rank),
        (ValueError, "root", comm.igather_into, whole, x, SIZE),
        (ValueError, "op must be", comm.reduce_scatter_into, x, whole, "add"),
        (TypeError, "NoneType", comm.gather_into, None, x, comm.rank),
        (TypeError, "dict", comm.all_gather_into, {"x": whole}, x),
    ]:
        with pytest.raises(error, match=words):
            call(*arguments)
    assert comm.all_gather_into(whole, x).all()


@ranks(2)
def test_ranks_that_disagree_on_a_part_are_told(comm):
    own = np.ones(2 + comm.rank)
    with pytest.raises(tw.MismatchError):
        comm.all_to_all_into(np.zeros(2 * own.size), [own, own])
