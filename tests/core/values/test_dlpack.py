"""DLPack producers that hand over a copy, or pinned memory."""

import ctypes

import numpy as np
import pytest
from support.ranks import ranks


def pointer_in(capsule, name):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


class Producer:
    def __init__(self, device_type=1):
        self.array, self.device_type = np.zeros(4, "f4"), device_type

    def __dlpack_device__(self):
        return self.device_type, 0


class Pinned(Producer):
    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8).value = self.device_type
        return capsule


class CopiesIfAllowed(Producer):
    def __dlpack__(self, copy=None, **options):
        return (self.array if copy is False else self.array.copy()).__dlpack__()


class MustCopy(Producer):
    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("not without a copy")
        return self.array.copy().__dlpack__()


class FlagsItsOneCopy(Producer):
    def __dlpack__(self, max_version):
        self.copy = getattr(self, "copy", self.array.copy())
        capsule = self.copy.__dlpack__(max_version=max_version)
        ctypes.c_uint64.from_address(pointer_in(capsule, b"dltensor_versioned") + 24).value = 2
        return capsule


class CopiesSilently(Producer):
    def __dlpack__(self, **options):
        return self.array.copy().__dlpack__(**options)


class OldAndCopies(Producer):
    def __dlpack__(self, stream=None):
        return self.array.copy().__dlpack__()


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")
@ranks(2)
def test_a_producer_of_copies_is_sent_but_never_filled(comm):
    peer = 1 - comm.rank
    for kind in MustCopy, FlagsItsOneCopy, CopiesSilently, OldAndCopies:
        producer = kind()
        producer.array += 3
        comm.send(producer, peer)
        for fill in comm.recv_into, comm.irecv_into, comm.all_reduce:
            with pytest.raises(TypeError, match=f"{kind.__name__} .* copy"):
                fill(producer)
        assert comm.recv(peer).tolist() == [3] * 4


@ranks(2)
def test_pinned_memory_and_a_producer_that_need_not_copy_are_filled(comm):
    peer = 1 - comm.rank
    for producer in Pinned(3), Pinned(11), CopiesIfAllowed():
        producer.array += comm.rank + 1
        comm.send(producer, peer)
        comm.recv_into(producer, peer)
        assert producer.array.tolist() == [peer + 1] * 4
        assert comm.all_reduce(producer).array.tolist() == [3] * 4
