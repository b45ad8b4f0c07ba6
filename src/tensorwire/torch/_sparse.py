"""The sum of sparse tensors, which DDP needs for sparse embeddings."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tensorwire as tw
from tensorwire.lowlevel import new_lock, prepare


def all_reduce(comm: tw.Communicator, tensor: Tensor, op: str) -> prepare.Call[None]:
    """Every rank gets every other's entries and adds them up in rank order."""
    if op != "sum":
        raise ValueError(f"sparse tensors can only be summed, not reduced by {op}")
    mine = tensor.detach().coalesce()
    kind = f"{tensor.dtype}{list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"
    call = prepare.all_gather(comm, (kind, mine.indices(), mine.values()))
    lock, written = new_lock(), False

    def add_up(arrived: list[Any]) -> None:
        nonlocal written
        kinds, indices, values = zip(*arrived, strict=True)
        if len(set(kinds)) > 1:
            raise tw.MismatchError(f"the ranks' sparse tensors differ: {'; '.join(kinds)}")
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=True
        )
        # The caller and the thread that completes futures may both get here.
        with lock, torch.no_grad(), _keeping_denormals():
            if not written:
                tensor.copy_(total.coalesce())
            written = True

    return prepare.then(call, add_up)


@contextlib.contextmanager
def _keeping_denormals() -> Iterator[None]:
    """So that every rank gets the same bits. Torch cannot be asked for this thread's mode."""
    flushes = sys.float_info.min / 2 == 0
    try:
        if flushes:
            torch.set_flush_denormal(False)
        yield
    finally:
        if flushes:
            torch.set_flush_denormal(True)
