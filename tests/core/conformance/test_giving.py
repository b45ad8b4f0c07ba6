"""`tw.empty` and `copy=False`. For the memory itself, see test_memory.py and test_reuse.py."""

import numpy as np
import pytest
from support.pages import pages_of
from support.ranks import BRIEF, LARGE, MIB, NO_BUDGET, SMALL, counter, is_pattern, pattern, ranks

import tensorwire as tw

both_sizes = pytest.mark.parametrize("nbytes", [SMALL, LARGE])


def shared(nbytes, seed=0, dtype="u1"):
    array = tw.empty(nbytes, dtype)
    np.asarray(array)[:] = pattern(nbytes, seed)
    return array


def is_given_away(comm, value):
    try:
        comm.isend(value, comm.rank, 99).cancel()
    except ValueError as error:
        assert "given away" in str(error)
        return True
    return False


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (3, "f4"),
        ((), int),
        ([2, 0], "c8"),
        ((2, np.int8(3)), "i1,>f8"),
        (5, "bfloat16"),
        (2, "3f4"),
    ],
)
def test_empty_makes_what_numpy_would(shape, dtype):
    array, model = tw.empty(shape, dtype), np.empty(shape, dtype)
    assert type(array) is np.ndarray and (array.shape, array.dtype) == (model.shape, model.dtype)
    assert array.flags.writeable and array.flags.c_contiguous


def check_handing_on(comm, dtype, kind):
    def leaves(tree):
        return [tree["whole"], tree["more"][0], tree["more"][1]]

    if comm.rank == 0:
        tree = {"whole": shared(LARGE, 0, dtype), "step": 7, "plain": pattern(LARGE, 5)}
        tree["more"] = [shared(2 * LARGE, 1, dtype)[:LARGE], shared(LARGE, 2, dtype)]
        tree["copied"] = [shared(SMALL, 3, dtype), shared(2 * LARGE, 4, dtype)[::2]]
        originals = [*map(pages_of, leaves(tree))]
        assert all(originals)
        comm.send(tree, 1, copy=False)
    tree = comm.recv((comm.rank - 1) % 3)
    for seed, leaf in enumerate(leaves(tree)):
        assert type(leaf) is kind and leaf.dtype == dtype
        assert np.array_equal(leaf, pattern(LARGE, seed) + np.uint8((comm.rank - 1) % 3))
        leaf += 1
    assert tree["step"] == 7 and is_pattern(tree["plain"], LARGE, 5)
    assert is_pattern(tree["copied"][0], SMALL, 3)
    assert np.array_equal(tree["copied"][1], pattern(2 * LARGE, 4)[::2])
    if comm.rank == 0:
        same_pages = [*map(pages_of, leaves(tree))] == originals
        assert same_pages == (not comm.side.over_tcp)
    else:
        comm.isend(tree, (comm.rank + 1) % 3, copy=False).wait()
        assert all(is_given_away(comm, leaf) for leaf in leaves(tree))


@ranks(3)
def test_the_very_same_pages_are_changed_and_handed_on(comm):
    check_handing_on(comm, np.dtype("u1"), np.ndarray)


@ranks(3, torch=True)
def test_so_are_those_of_tensors(comm):
    import torch

    check_handing_on(comm, torch.uint8, torch.Tensor)


@both_sizes
@pytest.mark.parametrize("make", [shared, pattern])
@ranks(2)
def test_a_second_send_raises_for_the_array_and_its_views(comm, make, nbytes):
    array, peer = make(nbytes), 1 - comm.rank
    earlier_view = array[5:]
    assert is_pattern(comm.sendrecv(array, peer, peer, copy=False), nbytes)
    for value in (array, earlier_view, array[::-3], {"a": [array[-1:]]}):
        assert is_given_away(comm, value)
    with pytest.raises(ValueError, match="given away"):
        comm.send(array, peer, copy=False)
    with pytest.raises(ValueError, match="given away"):
        comm.recv_into(array)
    del array, value
    assert is_given_away(comm, earlier_view) and comm.probe(peer) is None


@ranks(1, torch=True, paths=["shm"])
def test_a_second_send_raises_for_a_tensor_and_its_views(comm):
    import torch

    for tensor in (tw.empty((4, 5), torch.float32), torch.ones(4, 5)):
        comm.send(tensor.detach(), 0, copy=False)
        assert all(is_given_away(comm, view) for view in (tensor, tensor.T[1], tensor.numpy()))


@pytest.mark.parametrize("make", [shared, pattern])
@ranks(1, paths=["shm"])
def test_the_rest_of_an_array_is_still_the_senders(comm, make):
    matrix = make(600).reshape(20, 30)
    parts = [matrix[:5], matrix[5:10], matrix[10:, :7], matrix[10:, 7::2], matrix[10:, 8::2]]
    for given, part in enumerate(parts, 1):
        comm.send(part, 0, copy=False)
        assert [is_given_away(comm, one) for one in parts] == [n < given for n in range(5)]
    assert is_given_away(comm, matrix)


@ranks(1, torch=True, paths=["shm"])
def test_memory_that_is_used_anew_is_not_taken_for_a_gift(comm):
    import torch

    def tensor(count):
        return torch.empty(64 * MIB, dtype=torch.uint8)[:count]  # So large that it is mapped.

    emptied = []
    for make in (shared, pattern, tensor):
        addresses = set()
        for _ in range(50):
            array = make(SMALL)
            addresses.add(array.data_ptr() if make is tensor else array.ctypes.data)
            comm.send(array, 0, copy=False)
            if make is tensor:
                emptied.append(array.untyped_storage().resize_(0))
        assert len(addresses) < 50, "no address came again, so this showed nothing"


@pytest.mark.parametrize("make", [shared, pattern])
@ranks(2, env=NO_BUDGET)
def test_a_send_that_had_no_effect_gives_nothing_away(comm, make):
    if comm.rank == 1:
        comm.side.hear(0)
        assert is_pattern(comm.recv(), LARGE)
        return
    array = make(LARGE)
    request = comm.isend(array, 1, copy=False)
    assert is_given_away(comm, array) and request.cancel()
    with pytest.raises(tw.TimeoutError):
        comm.send(array, 1, copy=False, timeout=BRIEF)
    with pytest.raises(TypeError):
        comm.send([array, object()], 1, copy=False)
    comm.side.tell(1)
    comm.send(array, 1, copy=False)


@ranks(2)
def test_a_gift_fills_a_buffer_is_taken_in_and_may_hold_a_leaf_twice(comm):
    if comm.rank == 0:
        comm.send(shared(LARGE), 1, copy=False)
        tied = shared(LARGE, 1)
        comm.send([tied, tied], 1, copy=False)
        comm.send([shared(LARGE // 32, seed) for seed in range(300)], 1, copy=False)
        return comm.send(None, 1, 1)
    with pytest.raises(tw.MismatchError):
        comm.recv_into(np.zeros(1))
    comm.recv_into(out := np.zeros(LARGE, np.uint8))
    comm.recv(0, 1)
    assert is_pattern(out, LARGE) and [is_pattern(leaf, LARGE, 1) for leaf in comm.recv()] == [1, 1]
    assert all(is_pattern(leaf, LARGE // 32, seed) for seed, leaf in enumerate(comm.recv()))


@ranks(2)
def test_an_ordinary_send_from_shared_memory_is_a_copy_without_system_calls(comm):
    if comm.rank == 0:
        array = shared(LARGE)
        for seed in range(1, 4):
            comm.isend(array, 1).wait()
            array[:] = pattern(LARGE, seed)
        return
    comm.recv_into(out := tw.empty(LARGE, "u1"))
    arrays = [out, comm.recv(), comm.recv()]
    assert all(is_pattern(array, LARGE, seed) for seed, array in enumerate(arrays))
    assert counter(comm, "copied_from_view", 0) == (0 if comm.side.over_tcp else 3)


@pytest.mark.parametrize("seed", range(3))
@ranks(1, paths=["shm"])
def test_exactly_the_views_that_share_a_byte_with_a_gift_are_refused(comm, seed):
    random = np.random.default_rng(seed)

    def any_slice(extent):
        start, count = random.integers(extent), random.choice([1, 1, 2, 3, extent])
        step = random.choice([1, 1, 2, 3])
        return slice(start, start + count * step, step)

    for _ in range(20):
        flat, given = np.zeros(5040, "i2"), np.zeros(5040, bool)
        for _ in range(100):
            shape = [(5040,), (70, 72), (140, 36), (7, 10, 72), (20, 21, 12)][random.integers(5)]
            index, way = tuple(map(any_slice, shape)), random.choice([1, -1])
            view, marks = (whole.reshape(shape)[index][::way].T for whole in (flat, given))
            assert is_given_away(comm, view) == marks.any()
            if not marks.any():
                comm.send(view, 0, copy=False)
                marks[...] = True
