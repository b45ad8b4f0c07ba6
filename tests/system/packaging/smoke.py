"""What each rank runs in a new installation: a little of everything, with NumPy alone."""

import asyncio
import importlib.metadata
import importlib.util
import platform

import ml_dtypes
import numpy as np

import tensorwire as tw


def bytes_of(rank, nbytes):
    return np.random.default_rng(rank).integers(0, 256, nbytes, np.uint8)


def messages(comm, peer):
    for nbytes in (0, 8, 5000, 100_000, 9_000_001):
        out = np.zeros(2 * nbytes, np.uint8)
        request = comm.irecv_into(out[::2], peer)
        comm.send(bytes_of(comm.rank, nbytes), peer)
        request.wait()
        assert np.array_equal(out[::2], bytes_of(peer, nbytes)) and not out[1::2].any()
        arrived = comm.sendrecv(bytes_of(comm.rank, nbytes), peer, peer)
        assert np.array_equal(arrived, bytes_of(peer, nbytes))
    matrix = np.arange(6000).reshape(60, 100).astype(ml_dtypes.bfloat16).T
    plain = {"é": (None, True, -(2**70), 0.5), (1, b"\xff"): ["text"]}
    arrived, rest = comm.sendrecv([matrix, plain], peer, peer)
    assert rest == plain and arrived.dtype == matrix.dtype and np.array_equal(arrived, matrix)
    gift = tw.empty(1 << 20, "f4")
    gift[:] = comm.rank
    assert (comm.sendrecv(gift, peer, peer, copy=False) == peer).all()


def reductions(comm):
    for dtype in ("i1", "u2", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16):
        first, second = (bytes_of(rank, 70_001).astype("i1").astype(dtype) for rank in (0, 1))
        for op, combine in (("sum", np.add), ("max", np.maximum)):
            result = comm.all_reduce([first, second][comm.rank].copy(), op)
            assert np.array_equal(result, combine(first, second)), (dtype, op)


async def awaiting(comm, peer):
    comm.isend(comm.rank, peer)
    assert await comm.irecv(peer) == peer


def timing_out(comm):
    try:
        comm.recv(tag=5, timeout=0.01)
    except tw.TimeoutError as error:
        assert "tag 5" in str(error)
    else:
        raise AssertionError("a message came from nowhere")


assert importlib.util.find_spec("torch") is None
assert tw.__version__ == importlib.metadata.version("tensorwire")
with tw.init() as comm:
    messages(comm, 1 - comm.rank)
    reductions(comm)
    asyncio.run(awaiting(comm, 1 - comm.rank))
    timing_out(comm)
    comm.barrier()
print("passed with", tw.__file__, "on", platform.machine())
