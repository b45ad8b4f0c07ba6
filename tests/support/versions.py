"""Values for a publisher, whose every leaf says which version it is of."""

import functools
import os

import numpy as np
import pytest
from support.children import DEADLINE
from support.ranks import KIB, MIB

from tensorwire.publishing import _search

# Sent as a small message, and mapped or offered.
both_sizes = pytest.mark.parametrize("nbytes", [KIB, 2 * MIB])
TWO_PATHS = ("shm", "tcp")


def patient(body):
    """For a rank whose `poll` or short timeout must not take a slow publisher for a stopped one."""

    @functools.wraps(body)
    def patiently(comm, **parameters):
        _search._PATIENCE_SECONDS = DEADLINE
        body(comm, **parameters)

    return patiently


def version(number, nbytes=2 * MIB):
    half = nbytes // 16
    return {
        "first": np.full(half, number),
        "tiny": np.full(3, number, "i4"),
        "page": np.full(600, number),
        "last": np.full((2, half // 2), number),
    }


def number_of(value):
    """It must be whole."""
    [number] = {int(bound) for leaf in value.values() for bound in (leaf.min(), leaf.max())}
    return number


def versions_kept(pid="self"):
    """The inodes of the shared memory that a process keeps alive for arrays."""
    with open(f"/proc/{pid}/maps") as maps:
        kept = {int(line.split()[4]) for line in maps if "memfd:tensorwire-array" in line}
    for entry in os.scandir(f"/proc/{pid}/fd"):
        try:
            if "memfd:tensorwire-array" in os.readlink(entry):
                kept.add(os.stat(entry).st_ino)
        except FileNotFoundError:
            pass
    return kept
