"""The sum of sparse tensors, which DDP needs for sparse embeddings."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tensorwire as tw
from tensorwire.lowlevel import prepare
from tensorwire.torch._arguments import Options
from tensorwire.torch._runner import Runner
from tensorwire.torch._work import Kind

_KIND = Kind("sparse_all_reduce", "_ALLREDUCE_SPARSE")


def all_reduce(runner: Runner, xs: list[Tensor], options: Options) -> dist.Work:
    """Every rank gets every other's entries and adds them up in rank order."""
    if options.op != "sum":
        raise ValueError(f"sparse tensors can only be summed, not reduced by {options.op}")
    xs = [*xs]  # The caller may use its list again.
    first = xs[0]
    if earlier := runner.unwritten.get(id(first)):
        earlier.wait()  # The entries are read here and now, not when the call's turn comes.
    mine = functools.reduce(torch.add, [x.detach() for x in xs]).coalesce()
    kind = f"{first.dtype}{list(first.shape)} with {first.sparse_dim()} sparse dimensions"

    def add_up(arrived: list[Any]) -> None:
        kinds, indices, values = zip(*arrived, strict=True)
        if len(set(kinds)) > 1:
            raise tw.MismatchError(f"the ranks' sparse tensors differ: {'; '.join(kinds)}")
        for x in xs:
            with torch.inference_mode(x.is_inference()), torch.no_grad(), _keeping_denormals():
                total = torch.sparse_coo_tensor(
                    torch.cat(indices, 1), torch.cat(values), x.shape, check_invariants=True
                )
                x.copy_(total.coalesce())

    call = prepare.all_gather(runner.comm, (kind, mine.indices(), mine.values()))
    return runner.run_and_write(_KIND, [call], add_up, xs, options)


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
