"""`tw.take` sends and fills scattered slices where they lie."""

import numpy as np
import pytest
from hypothesis import strategies as st
from support.ranks import LARGE, pattern, ranks
from support.samples import exactly, for_examples, noise, views
from support.shortage import room_for

import tensorwire as tw

shm = {"paths": ["shm"]}


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 7, 40]), min_size=1, max_size=3)))
    dtype = np.dtype(draw(st.sampled_from(["u1", "f4", "c16", "S3"])))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    extent = shape[axis]
    sent = draw(st.lists(st.integers(-extent, extent - 1), max_size=extent))
    filled = draw(st.permutations(range(extent)))[: len(sent)]
    return draw(views(shape, dtype))[0], sent, draw(views(shape, dtype)), filled, axis


@ranks(1, **shm)
def test_it_is_numpys_take_for_any_strides(comm):
    def check(case):
        source, sent, (target, _), filled, axis = case
        expected = np.take(source, np.array(sent, int), axis)
        assert exactly(comm.sendrecv(tw.take(source, sent, axis), 0, 0)) == exactly(expected)
        if not target.flags.writeable or 0 in target.strides:
            return
        after = target.copy()
        np.moveaxis(after, axis, 0)[filled] = np.moveaxis(expected, axis, 0)
        request = comm.irecv_into(tw.take(target, filled, axis), 0)
        comm.send(tw.take(source, sent, axis), 0)
        assert request.wait().shape == expected.shape and exactly(target) == exactly(after)

    for_examples(300, cases(), check)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3000, 1021), 0), ((2, 3, 500, 777), 2), ((9, 70_000), 1)]
)
@ranks(2)
def test_scattered_blocks_move_into_other_scattered_blocks(comm, shape, axis):
    caches = [noise(shape, np.dtype("u2"), rank) for rank in range(2)]
    ids = [np.random.default_rng(rank).permutation(shape[axis])[::2] for rank in range(2)]
    mine = {"blocks": tw.take(caches[comm.rank], ids[comm.rank], axis), "request": comm.rank + 7}
    if comm.rank == 0:
        return comm.send(mine, 1)
    expected = caches[1].copy()
    np.moveaxis(expected, axis, 0)[ids[1]] = np.moveaxis(caches[0], axis, 0)[ids[0]]
    assert comm.recv_into(mine, 0).value["request"] == 7 and np.array_equal(caches[1], expected)


@ranks(2)
def test_it_needs_no_memory_for_the_data(comm):
    cache = np.full((16_384, 4096), comm.rank, "u1")
    blocks = tw.take(cache, np.arange(len(cache))[::-1])
    comm.side.meet()
    with room_for(cache.nbytes // 4):
        comm.recv_into(blocks, 1) if comm.rank == 0 else comm.send(blocks, 0)
    assert cache.all()


@ranks(1, **shm)
def test_indices_of_every_form(comm):
    table = np.arange(24.0).reshape(4, 3, 2)
    forms = [
        2,
        np.uint8(1),
        [],
        range(3),
        (2, 2),
        [[0, 1], [-1, 0]],
        np.arange(3, dtype=">u2")[::-1],
    ]
    for indices in forms:
        expected = np.take(table, np.array(indices, int), 1)
        taken = tw.take(table, indices, axis=1)
        assert exactly(comm.sendrecv(taken, 0, 0)) == exactly(taken.gather()) == exactly(expected)
    indices = np.array([0, 1])
    taken = tw.take(table, indices)
    indices[:] = 99
    table += 1
    flat = np.empty(12)
    comm.send(taken, 0)
    assert comm.recv_into(flat).shape == (2, 3, 2) and np.array_equal(flat, table[:2].ravel())


@ranks(1, **shm)
def test_bad_input_raises_at_once(comm):
    table = np.zeros((4, 2))
    for error, text, arguments in [
        *[(IndexError, f"{n} is out of range", (table, [0, n])) for n in (4, -5, 2**70)],
        (IndexError, "out of range", (table, np.array([2**64 - 1], "u8"))),
        (IndexError, "axis 2", (table, [0], 2)),
        (IndexError, "axis 0", (np.zeros(()), [0])),
        (TypeError, "flatnonzero", (table, [True, False])),
        *[(TypeError, "must be integers", (table, bad)) for bad in ([0.0], None, slice(2), {1})],
        (TypeError, "needs an array, not list", ([1, 2], [0])),
    ]:
        with pytest.raises(error, match=text):
            tw.take(*arguments)
    overlapping = np.lib.stride_tricks.as_strided(table, (3, 2), (8, 8))
    for text, out in [
        (r"out\[0\]: the index 3 is repeated", tw.take(table, [3, 1, -1])),
        ("read-only", tw.take(np.frombuffer(bytes(8), "u1"), [0])),
        ("overlap", tw.take(overlapping, [0, 1])),
    ]:
        with pytest.raises(ValueError, match=text):
            comm.irecv_into([out], 0)
    comm.send(np.ones((3, 2)), 0)
    with pytest.raises(tw.MismatchError, match=r"buffer is float64 of shape \(2, 2\)"):
        comm.recv_into(tw.take(table, [0, 1]))
    taken = tw.take(table, [3])
    table.resize((1, 2), refcheck=False)
    with pytest.raises(ValueError, match=r"shape was \(4, 2\)"):
        comm.send(taken, 0)


@ranks(2, **shm)
def test_it_gives_nothing_away_and_avoids_what_was_given(comm):
    if comm.rank == 1:
        return [comm.recv(0) for _ in range(4)] and None
    cache = tw.empty((4, LARGE), "u1")
    for _ in range(2):
        comm.send(tw.take(cache, [2, 0]), 1, copy=False)
    comm.send(cache[1], 1, copy=False)
    comm.send(tw.take(cache, [2, 0]), 1)
    with pytest.raises(ValueError, match="given away"):
        comm.send(tw.take(cache, [2, 1]), 1)


@ranks(3)
def test_collectives_take_it_as_an_array(comm):
    rows, rank = 5000, comm.rank
    table = np.full((rows, 8), rank + 1.0)
    ids = np.random.default_rng(rank).permutation(rows)
    comm.all_reduce(tw.take(table, ids[:3000]))
    assert (table[ids[:3000]] == 6).all() and (table[ids[3000:]] == rank + 1).all()
    comm.broadcast_into(tw.take(table, ids[3000:4000]), 2)
    assert (table[ids[3000:4000]] == 3).all()
    parts = [tw.take(table, ids[first:30:3]) for first in range(3)]
    comm.all_gather_into(parts, tw.take(table, ids[-10:]))
    assert (table[ids[:30], 0] == [1, 2, 3] * 10).all()
    assert comm.reduce_scatter(tw.take(table, ids[-3:])).tolist() == [[6] * 8]
    with pytest.raises(ValueError, match="overlap"):
        comm.all_gather_into([parts[0]] * 3, parts[1])


@ranks(2, torch=True, **shm)
def test_tensors(comm):
    import torch

    def cache(rank):
        bits = torch.from_numpy(pattern(2 * 64 * 512, rank) % 64)
        return bits.view(2, 64, 512).bfloat16()

    mine, ids = cache(comm.rank), torch.tensor([5, 63, 0], dtype=torch.int32)
    if comm.rank == 0:
        return [comm.send(tw.take(torch.nn.Parameter(mine), ids, 1), 1) for _ in "ab"] and None
    expected = cache(0).index_select(1, ids)
    assert torch.equal(comm.recv(0), expected)
    version = mine._version
    comm.recv_into(tw.take(mine, [1, 2, 9], 1), 0)
    assert torch.equal(mine, cache(1).index_copy_(1, torch.tensor([1, 2, 9]), expected))
    assert mine._version > version
