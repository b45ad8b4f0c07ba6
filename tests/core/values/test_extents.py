"""Finding the views that overlap, without comparing every two."""

import itertools
import random

import numpy as np

from tensorwire._values.extents import Extent, near_pairs


def extent_of(view):
    return Extent.of(view.ctypes.data, view.shape, view.strides, view.itemsize)


def test_every_two_that_overlap_are_found():
    chance, block, overlapping = random.Random(0), np.zeros(6 * 7 * 8, "u2"), 0

    def random_view():
        whole = block.view(chance.choice(["u1", "u2"]))
        whole = whole.reshape(chance.choice([(6, 7, -1), (7, -1), (-1, 8), (-1,)]))
        cuts = [
            slice(
                start := chance.randrange(n),
                start + chance.choice([1, 2, n]),
                chance.choice([1, 2]),
            )
            for n in whole.shape
        ]
        return whole[tuple(cuts)][:: chance.choice([1, -1])].T

    for _ in range(1500):
        views = [random_view() for _ in range(chance.randrange(2, 7))]
        pairs = itertools.combinations(range(len(views)), 2)
        shared = {(i, j) for i, j in pairs if np.shares_memory(views[i], views[j])}
        found = {*near_pairs([extent_of(view) for view in views])}
        assert shared <= found and all(i < j for i, j in found)
        overlapping += len(shared)
    assert overlapping > 500


def test_the_slices_of_a_block_along_any_axis_need_no_comparing():
    block = np.zeros((30, 40, 50), "f4")
    for axis in range(3):
        for views in np.moveaxis(block, axis, 0), np.split(block, 10, axis):
            assert not [*near_pairs([extent_of(view) for view in views])]
