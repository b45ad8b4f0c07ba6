"""What is at a stated limit arrives, and what is past it is refused."""

import mmap

import numpy as np
import psutil
import pytest
from support.ranks import MIB, ranks

one_path = {"paths": ["shm"]}


def nested(depth, leaf, wrap=lambda inner: [inner]):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


@ranks(1, **one_path)
def test_a_tree_is_at_most_256_deep(comm):
    assert comm.sendrecv(nested(256, 1), 0, 0) == nested(256, 1)
    comm.send(nested(256, np.ones(1), lambda inner: {"k": inner}), 0)
    comm.recv_into(nested(256, out := np.zeros((1, 1)), lambda inner: {"k": inner}))
    assert out.all()
    for value in (nested(257, 1), nested(100_000, 1), {nested(256, 1, lambda inner: (inner,)): 1}):
        with pytest.raises(ValueError, match="more than 256 deep"):
            comm.send(value, 0)


@ranks(1, **one_path)
def test_a_tree_that_is_too_large_is_refused_however_little_memory_it_takes(comm):
    doubling = nested(100, None, lambda inner: [inner, inner])
    for value in (doubling, [[b"a"] * 2048] * 2049, [{"k" * MIB: 1}] * 257):
        with pytest.raises(ValueError, match="too large: the limits are"):
            comm.send(value, 0)
    assert comm.probe() is None


@ranks(2, **one_path)
def test_a_tree_of_the_most_leaves_arrives(comm):
    tree = [[b"a"] * 2048] * 2048
    assert comm.send(tree, 1) is None if comm.rank == 0 else comm.recv() == tree


@ranks(1, torch=True, **one_path)
def test_an_array_has_at_most_64_dimensions(comm):
    import torch

    assert comm.sendrecv(torch.ones([1] * 64), 0, 0).ndim == 64
    with pytest.raises(ValueError, match=r"64 dimensions|dimension .* 64"):
        comm.send(torch.ones([1] * 65), 0)


@ranks(2)
def test_a_message_is_at_most_one_tebibyte(comm):
    half = np.broadcast_to(np.uint8(1), 2**39)
    if comm.rank == 0:
        for value in ([half, half, b"1"], np.broadcast_to(np.uint8(1), (2**31, 2**31))):
            with pytest.raises(ValueError, match="1 TiB"):
                comm.send(value, 1)
        request = comm.isend([half, half], 1)
        comm.side.hear(1)
        assert request.cancel()
    else:
        assert comm.probe(timeout=None).nbytes == 2**40
        comm.side.tell(0)


@ranks(2)
def test_a_message_that_finds_no_memory_stays(comm):
    if comm.rank == 0:
        return comm.send(np.broadcast_to(np.ones(MIB, "u1"), (300, MIB)), 1)
    process = psutil.Process()
    comm.probe(timeout=None)
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 200 * MIB, limits[1]))
    with pytest.raises(MemoryError, match="still waiting"):
        comm.recv()
    process.rlimit(psutil.RLIMIT_AS, limits)
    assert comm.recv().min() == 1


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().total < 7 << 30, reason="needs 7 GiB of memory")
@ranks(2)
def test_an_array_above_four_gibibytes_arrives_whole(comm):
    count = (1 << 29) + 12_345
    marks = np.r_[0:count:300_007, (1 << 28) - 1, 1 << 28, (1 << 29) - 1, 1 << 29, count - 1]
    if comm.rank == 0:
        # Pages that are never written cost the sender no memory.
        array = np.frombuffer(mmap.mmap(-1, count * 8, mmap.MAP_PRIVATE), np.int64)
        array[marks] = marks + 1
        comm.send(array, 1)
        return
    array, status = comm.recv_from()
    assert status.nbytes == array.nbytes == count * 8 > 1 << 32
    assert np.array_equal(array[marks], marks + 1)
    assert array.sum() == (np.unique(marks) + 1).sum()
