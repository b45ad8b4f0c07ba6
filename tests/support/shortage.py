"""A process at the end of its address space."""

import contextlib
import ctypes
import resource
import threading

import psutil

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_libc.free.argtypes = [ctypes.c_void_p]


@contextlib.contextmanager
def room_for(nbytes):
    """Only so much more can be mapped."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextlib.contextmanager
def out_of_memory(smallest=4096, cached=()):
    """Nothing more can be mapped, and the heap has no block of `smallest` bytes left.

    The heap keeps small blocks by size for the same size. Those of the `cached` sizes go too.
    """
    blocks, count = (ctypes.c_void_p * 1_000_000)(), 0
    # Python keeps its small objects apart from the heap. This leaves it some room for them.
    room_for_python = [bytes(size) for size in range(16, 480, 16) for _ in range(300)][::100]
    with room_for(0):
        try:
            for size in (1 << 20, 1 << 14, smallest, *cached):
                while block := _libc.malloc(size):
                    blocks[count], count = block, count + 1
            yield
        finally:
            for index in range(count):
                _libc.free(blocks[index])
            del room_for_python


@contextlib.contextmanager
def no_threads():
    usual = threading.stack_size(1 << 46)
    try:
        yield
    finally:
        threading.stack_size(usual)


def fail_once(owner, name):
    """The next call of that function raises `MemoryError`."""
    real, failures = getattr(owner, name), [MemoryError]

    def call(*args):
        if failures:
            raise failures.pop()
        return real(*args)

    setattr(owner, name, call)


def refuse_a_lock(thread_name):
    """That thread's next wait for an event or a condition fails as in a shortage.

    Returns a list that is empty until it has. A real one would spare the thread's own free blocks.
    """
    refused, allocate = [], threading._allocate_lock

    def allocate_or_refuse():
        if threading.current_thread().name == thread_name and not refused:
            refused.append(True)
            raise RuntimeError("can't allocate lock")
        return allocate()

    threading._allocate_lock = allocate_or_refuse
    return refused
