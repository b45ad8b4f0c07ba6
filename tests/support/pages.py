"""Looking at the shared memory of `tw.empty` from outside the library."""

import contextlib
import os
import resource

import numpy as np

import tensorwire as tw

ONE_HOST = ["shm", "shm-no-attach"]


def filled(nbytes, fill=1):
    array = tw.empty(nbytes, "u1")
    array[:] = fill
    return array


def pages_of(array):
    """The inode of the shared memory that holds it, which is the same in every process."""
    address = np.asarray(array).ctypes.data
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *_ in map(str.split, maps):
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                return int(inode)


def shared_arrays():
    """The descriptors and mappings by which this process keeps arrays' shared memory alive."""
    with open("/proc/self/maps") as maps:
        names = [*maps]
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return sum("memfd:tensorwire-array" in name for name in names)


def limit_descriptors(spare):
    highest = max(map(int, os.listdir("/proc/self/fd")))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + spare, before[1]))
    return before


def use_up_descriptors():
    limit_descriptors(spare=1)
    with contextlib.suppress(OSError):
        while True:
            os.open(os.devnull, os.O_RDONLY)
