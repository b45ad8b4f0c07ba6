"""The arguments that gloo refuses, with the words that its errors have and programs look for.

Each function yields what is wrong with one kind of call. Only the first finding is asked for.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import tensorwire as tw
from tensorwire.torch._arguments import Options

Findings = Iterator[str]
Lists = list[list[Tensor]]


def nothing(*_: object) -> Findings:
    yield from ()


def _root(comm: tw.Communicator, options: Options) -> Findings:
    if not 0 <= options.root < comm.size:
        yield f"invalid root rank: {options.root}"


def _root_tensor(xs: list[Tensor], options: Options) -> Findings:
    if not 0 <= options.root_tensor < len(xs):
        yield f"invalid root tensor: {options.root_tensor}"


def _single(items: Sequence[object], what: str) -> Findings:
    if len(items) != 1:
        yield f"requires a single-element {what}"


def _like(model: Tensor, xs: list[Tensor]) -> Findings:
    for index, x in enumerate(xs):
        if x is model:
            continue
        if x.layout != model.layout:
            yield f"invalid tensor layout at index {index}"
        if x.dtype != model.dtype:
            yield f"invalid tensor type at index {index}: {x.dtype}, not {model.dtype}"
        if x.shape != model.shape:
            yield f"invalid tensor size at index {index}: {[*x.shape]}, not {[*model.shape]}"


def _parts_at_root(
    comm: tw.Communicator, lists: Lists, own: Tensor, side: str, options: Options
) -> Findings:
    if comm.rank != options.root:
        if lists:
            yield f"requires empty {side} on non-root"
        return
    yield from _single(lists, f"{side} list")
    if (count := len(lists[0])) != comm.size:
        yield f"Incorrect {side} list size {count}. {side.title()} list size should be {comm.size}"
    yield from _like(own, lists[0])


def broadcast(comm: tw.Communicator, xs: list[Tensor], options: Options) -> Findings:
    yield from _root(comm, options)
    yield from _root_tensor(xs, options)
    yield from _like(xs[0], xs)


def all_reduce(comm: tw.Communicator, xs: list[Tensor], options: Options) -> Findings:
    if not xs:
        yield "requires non-empty tensor list"
    yield from _like(xs[0], xs)
    if xs[0].is_sparse and options.op != "sum":
        yield "unsupported reduction operation"


def all_reduce_coalesced(comm: tw.Communicator, xs: list[Tensor], options: Options) -> Findings:
    if not xs:
        yield "requires non-empty tensor list"
    for index, x in enumerate(xs):
        if x.layout != xs[0].layout:
            yield f"invalid tensor layout at index {index}"
        if x.dtype != xs[0].dtype:
            yield "tensors must all have the same type"
    if xs[0].layout != torch.strided:
        yield "unsupported layout"


def reduce(comm: tw.Communicator, xs: list[Tensor], options: Options) -> Findings:
    yield from _root(comm, options)
    yield from _root_tensor(xs, options)
    yield from _single(xs, "tensor list")


def gather(comm: tw.Communicator, outs: Lists, xs: list[Tensor], options: Options) -> Findings:
    yield from _root(comm, options)
    yield from _single(xs, "input tensor list")
    yield from _parts_at_root(comm, outs, xs[0], "output", options)


def scatter(comm: tw.Communicator, outs: list[Tensor], xs: Lists, options: Options) -> Findings:
    yield from _root(comm, options)
    yield from _single(outs, "output tensor list")
    yield from _parts_at_root(comm, xs, outs[0], "input", options)


def all_gather(comm: tw.Communicator, outs: Lists, xs: list[Tensor], options: Options) -> Findings:
    if not xs:
        yield "requires non-empty input tensor list"
    if len(outs) != len(xs):
        yield "requires input/output tensor lists to have the same length"
    for index, parts in enumerate(outs):
        if len(parts) != len(xs) * comm.size:
            yield f"invalid output tensor list at index {index}: {len(xs) * comm.size} are needed"
    for tensors in xs, *outs:
        yield from _like(xs[0], tensors)


def all_gather_coalesced(
    comm: tw.Communicator, outs: Lists, xs: list[Tensor], options: Options
) -> Findings:
    if not xs:
        yield "requires non-empty input tensor list"
    if len(outs) != comm.size:
        yield "output lists should be equal to world size"
    for of_rank in outs:
        if len(of_rank) != len(xs):
            yield f"invalid output size: {len(of_rank)} tensors, not {len(xs)}"
        for index, (out, x) in enumerate(zip(of_rank, xs, strict=True)):
            if out.shape != x.shape:
                yield f"invalid size of output tensor at index {index}"
            if out.dtype != x.dtype:
                yield f"invalid tensor type at index {index}"
