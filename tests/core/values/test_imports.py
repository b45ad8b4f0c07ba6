"""No call stops to import what its arrays do not need."""

import sys

import numpy as np
import pytest
from support.ranks import ranks

import tensorwire as tw


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"])
@ranks(2, torch=True, paths=["shm"])
def test_tensors_need_no_other_package(comm, name):
    import torch

    dtype, peer = getattr(torch, name), 1 - comm.rank
    x, before = torch.ones(4).to(dtype), set(sys.modules)
    assert "ml_dtypes" not in before
    for _ in range(3):
        comm.send(x, peer)
    assert comm.probe(peer, timeout=None).dtype == comm.recv(peer).dtype == dtype
    with pytest.raises(tw.MismatchError):
        comm.recv_into(torch.ones(5).to(dtype), peer)
    out = tw.empty(4, dtype)
    assert name in repr(comm.recv_into(out, peer))
    comm.send(out, peer, 1, copy=False)
    for call in comm.all_reduce, comm.reduce_scatter, comm.all_gather, comm.broadcast_into:
        call(x)
    for array in x, np.ones(2, "f4"), np.ones(2, "i1"):
        comm.scan(array, "max", exclusive=True)
    assert {module.partition(".")[0] for module in set(sys.modules) - before} <= {"tensorwire"}
    comm.barrier()
