"""Ranks that have a simulated GPU."""

import importlib

import numpy as np
import pytest
from support.ranks import ranks

PINNED = 256 << 10
# Counts of float32: within one piece, and several times the whole pool.
FEW, MANY = 25, 200_003
SMALL_POOL = {"TENSORWIRE_PINNED_LIMIT": str(PINNED)}
TWO_PATHS = ("shm", "tcp")

both_libraries = pytest.mark.parametrize("library", ["cupy", "torch"])


def gpu_ranks(size, *, paths=("shm",), env=None, torch=False, **options):
    return ranks(size, paths=paths, env=SMALL_POOL | (env or {}), torch=torch, **options)


def simulate(library="cupy", *version):
    """Give this process a GPU, and return what makes and inspects its arrays."""
    module = importlib.import_module(f"support.simulator.{library}")
    module.install(*version)
    arrays = module.Arrays()

    def holding(values, stream=None):
        """An array that will hold `values` once its stream gets there."""
        array = arrays.empty(values.shape, values.dtype)
        if stream is not None:
            arrays.inner().synchronize()
        arrays.write(array, values, stream)
        return array

    def holds(array, values):
        return type(array) is arrays.kind and same(arrays.peek(array), values)

    arrays.holding, arrays.holds = holding, holds
    return arrays


def numbers(count, seed=0):
    return np.random.default_rng(seed).integers(1, 1000, count).astype("float32")


def same(array, values):
    array = np.asarray(array)
    return array.dtype == values.dtype and np.array_equal(array, values)
