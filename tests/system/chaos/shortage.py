"""Leaves this process without memory for a moment, in a way that only tensorwire feels.

The tests' own code could not keep its books if any line might fail. So a shortage begins when every
party is `exposed`, which is inside a call or about to make one, and none goes on until it is over.
"""

import contextlib
import ctypes
import resource
import time

import psutil

_NAP = 0.001
_BLOCK_SIZES = (1 << 20, 1 << 16, 1 << 12, 512, 64, 16)
_MOST_BLOCKS = 1 << 15
_libc = ctypes.PyDLL(None)
_malloc, _free = _libc.malloc, _libc.free
_malloc.restype, _malloc.argtypes = ctypes.c_void_p, (ctypes.c_size_t,)
_free.restype, _free.argtypes = None, (ctypes.c_void_p,)


class Shortage:
    def __init__(self):
        self._coming = self._on = False
        self._blocks = (ctypes.c_void_p * _MOST_BLOCKS)()
        self._held = 0

    def expose(self, party):
        party.exposed = True
        while self._coming:
            time.sleep(_NAP)

    def shelter(self, party):
        # Each side sets its flag and then reads the other's.
        party.exposed = False
        while self._on:
            party.exposed = True
            time.sleep(_NAP)
            party.exposed = False

    def inflict(self, parties, random):
        sizes = _BLOCK_SIZES[: random.choice((2, 4, 6, 6))]
        seconds = random.choice((0.005, 0.02))
        self._gather(parties)
        usual = resource.getrlimit(resource.RLIMIT_AS)
        # At the present size, what is unmapped can be mapped again. At zero nothing can.
        lowered = (random.choice((0, psutil.Process().memory_info().vms)), usual[1])
        end = time.monotonic() + seconds
        try:
            resource.setrlimit(resource.RLIMIT_AS, lowered)
            with contextlib.suppress(MemoryError):
                self._use_up_heap(sizes)
                self._coming = False
                time.sleep(_NAP)
                while time.monotonic() < end:
                    self._use_up_heap(sizes)  # What was freed meanwhile.
                    time.sleep(_NAP)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, usual)
            while self._held:
                self._held -= 1
                _free(self._blocks[self._held])
            self._coming = self._on = False

    def _gather(self, parties):
        self._coming = self._on = True
        while not all(party.exposed for party in parties):
            self._on = False
            time.sleep(_NAP)
            self._on = True

    def _use_up_heap(self, sizes):
        for size in sizes:
            while self._held < _MOST_BLOCKS and (block := _malloc(size)):
                self._blocks[self._held] = block
                self._held += 1


shortage = Shortage()
