"""Generated dtypes, strides and trees arrive exactly, and fill exactly their buffers."""

import numpy as np
import pytest
from hypothesis import strategies as st
from support import samples
from support.ranks import KIB, ranks
from support.samples import elements, exactly, for_examples, with_echo


def check_arrays(comm, dtypes):
    def check(there, data):
        array = data.draw(samples.arrays(dtypes))
        out, base = data.draw(samples.views(tuple(array.shape), array.dtype))
        before = elements(out).copy()
        expected_base = elements(base).tobytes()
        there(array)
        comm.recv_into(out, 1)
        assert exactly(out) == exactly(array)
        elements(out)[...] = before
        assert elements(base).tobytes() == expected_base, "memory beside the view was written"

    with_echo(comm, lambda there: for_examples(100, st.data(), lambda data: check(there, data)))


def check_trees(comm, dtypes):
    def check(there, tree):
        there(tree)
        assert exactly(comm.recv(1)) == exactly(tree)

    trees = samples.trees(samples.plain_values() | samples.arrays(dtypes, 128 * KIB))
    with_echo(comm, lambda there: for_examples(80, trees, lambda tree: check(there, tree)))


def buffers_for(data, tree, pairs):
    """A tree of other views, with its dicts shuffled. `pairs` gets each leaf and its buffer."""
    if isinstance(tree, dict):
        items = data.draw(st.permutations([*tree.items()]))
        return {key: buffers_for(data, item, pairs) for key, item in items}
    if isinstance(tree, list | tuple):
        return [buffers_for(data, item, pairs) for item in tree]
    pairs.append((tree, data.draw(samples.views(tuple(tree.shape), tree.dtype))[0]))
    return pairs[-1][1]


def check_trees_of_buffers(comm, dtypes):
    def check(there, data):
        tree, pairs = data.draw(samples.trees(samples.arrays(dtypes, 128 * KIB))), []
        out = buffers_for(data, tree, pairs)
        there(tree)
        comm.recv_into(out, 1)
        assert all(exactly(leaf) == exactly(buffer) for leaf, buffer in pairs)

    with_echo(comm, lambda there: for_examples(40, st.data(), lambda data: check(there, data)))


CHECKS = {"arrays": check_arrays, "trees": check_trees, "buffers": check_trees_of_buffers}


@pytest.mark.parametrize("what", CHECKS)
@ranks(2)
def test_numpy(comm, what):
    CHECKS[what](comm, samples.numpy_dtypes())


@pytest.mark.slow
@pytest.mark.parametrize("what", CHECKS)
@ranks(2, torch=True)
def test_torch(comm, what):
    CHECKS[what](comm, st.sampled_from(samples.torch_dtypes()))


@ranks(2)
def test_sources_whose_elements_overlap_or_are_unaligned(comm):
    row = np.arange(40_000, dtype="f4")
    sources = [
        np.broadcast_to(row, (9, 40_000)),
        np.broadcast_to(row[:, None], (40_000, 9)),
        np.broadcast_to(np.float64(3), (300, 300)),
        np.lib.stride_tricks.sliding_window_view(row, 7),
        row.view("u1")[1:-3].view("f4"),
        np.ndarray((20_000,), "f4", row, 1, (7,)),
        row.reshape(200, 200).diagonal(),
    ]
    samples.check_arrivals(comm, [(source, source) for source in sources])
