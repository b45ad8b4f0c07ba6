"""What autograd records of gloo's reductions, besides the warning that their operators add.

Gloo divides a mean, and copies a rank's share of a reduce-scatter, with torch's own operators. So
gradients reach this rank's input through those, and never the other ranks'.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

import tensorwire as tw
from tensorwire.torch._arguments import Options


class _Assigned(torch.autograd.Function):
    """As though `out` were set to `source`, or to itself, over `divisor`. No data changes."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, source: Tensor | None, divisor: int) -> Tensor:
        ctx.mark_dirty(out)
        ctx.shape, ctx.divisor = None if source is None else source.shape, divisor
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        share = gradient / ctx.divisor
        if ctx.shape is None:
            return share, None, None
        return torch.zeros_like(gradient), share.reshape(ctx.shape), None


def _record(comm: tw.Communicator, out: Tensor, source: Tensor | None, options: Options) -> None:
    with suppress(RuntimeError):  # Autograd lets nothing be assigned to a leaf, and gloo fails.
        _Assigned.apply(out, source, comm.size if options.op == "mean" else 1)  # type: ignore[no-untyped-call]


def of_nothing(*_: object) -> None:
    pass


def of_all_reduce(comm: tw.Communicator, xs: list[Tensor], options: Options) -> None:
    if options.op == "mean":
        _record(comm, xs[0], None, options)


def of_reduce(comm: tw.Communicator, xs: list[Tensor], options: Options) -> None:
    if comm.rank == options.root:
        of_all_reduce(comm, xs, options)


def of_reduce_scatter(
    comm: tw.Communicator, outs: list[Tensor], xs: list[list[Tensor]], options: Options
) -> None:
    _record(comm, outs[0], xs[0][comm.rank], options)


def of_reduce_scatter_single(
    comm: tw.Communicator, out: Tensor, x: Tensor, options: Options
) -> None:
    _record(comm, out, x.reshape(comm.size, out.numel())[comm.rank], options)
