"""What a process holds, for tests that it stays flat."""

import ctypes
import gc
from typing import NamedTuple

import psutil
from support.children import wait_until


class Footprint(NamedTuple):
    private: int
    """Resident bytes that are neither shared nor a file's."""
    shared: int
    """Mapped bytes, since how many of a link's pages are resident depends on recent traffic."""
    resident: int
    descriptors: int
    threads: int

    @classmethod
    def measure(cls, earlier=None):
        """A thread that was joined lingers for a moment, so this waits for the earlier number."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        process = psutil.Process()
        wait_until(lambda: not earlier or process.num_threads() <= earlier.threads)
        shared = sum(one.size for one in process.memory_maps() if "/memfd:" in one.path)
        memory = process.memory_info()
        private = memory.rss - memory.shared
        return cls(private, shared, memory.rss, process.num_fds(), process.num_threads())

    def check_flat_since(self, before, slack_bytes):
        assert self.descriptors == before.descriptors, f"from {before} to {self}"
        growth = self.private + self.shared - before.private - before.shared
        assert growth <= slack_bytes, f"from {before} to {self}"

    def __str__(self):
        sizes = (
            f"{size / 2**20:.1f} MiB {name}"
            for name, size in zip(self._fields[:3], self[:3], strict=True)
        )
        return f"{', '.join(sizes)}, {self.descriptors} descriptors, {self.threads} threads"


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_in_use():
    """Bytes that malloc has handed out. Unlike resident memory, it ignores fragmentation."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counts = mallinfo().counts
    return counts[4] + counts[7]  # hblkhd and uordblks
