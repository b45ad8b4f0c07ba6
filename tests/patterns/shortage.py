"""A real and passing shortage of memory."""

import contextlib
import resource

import psutil
from support.ranks import MIB

TOO_LARGE = 96 * MIB  # More than a thread's malloc arena has in reserve.


@contextlib.contextmanager
def short_of_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (in_use + TOO_LARGE // 3, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
