"""pygloo's messages and collectives. Buffers are addresses, and `size` counts elements."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import ParamSpec

import tensorwire as tw
from tensorwire.compat.pygloo._context import Context
from tensorwire.compat.pygloo._enums import (
    ReduceOp,
    allreduceAlgorithm,
    glooDataType_t,
    member,
    op_name,
)
from tensorwire.compat.pygloo._memory import filled, view
from tensorwire.lowlevel import Split, checked_integer

_Arguments = ParamSpec("_Arguments")


def _raising_runtime_errors(call: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """pygloo raises `RuntimeError` for a bad value, where we raise `ValueError`."""

    @functools.wraps(call)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            call(*args, **kwargs)
        except ValueError as error:
            raise tw.Error(f"{call.__name__}: {error}") from None

    return guarded


# These two do without the decorator, whose frame would cost a third of a small message.
def send(
    context: Context, sendbuf: int, size: int, datatype: glooDataType_t, peer: int, tag: int = 0
) -> None:
    """Send to `peer`, and return once the buffer may be changed."""
    comm = context._comm or context._connected()
    if peer == context.rank:
        raise tw.Error(f"send: the peer is this very rank, {peer}")
    try:
        comm.send(view(sendbuf, size, datatype), peer, tag, timeout=context._seconds)
    except ValueError as error:
        raise tw.Error(f"send: {error}") from None


def recv(
    context: Context, recvbuf: int, size: int, datatype: glooDataType_t, peer: int, tag: int = 0
) -> None:
    """Receive a message of at most as many bytes. A longer one raises, and stays waiting."""
    comm = context._comm or context._connected()
    if peer == context.rank:
        raise tw.Error(f"recv: the peer is this very rank, {peer}")
    try:
        comm.recv_into(view(recvbuf, size, datatype), peer, tag, timeout=context._seconds)
    except ValueError as error:
        raise tw.Error(f"recv: {error}") from None


@_raising_runtime_errors
def barrier(context: Context, tag: int = 0) -> None:
    """Return once every rank has called it with this tag."""
    context._group(tag).barrier(timeout=context._seconds)


@_raising_runtime_errors
def allreduce(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: glooDataType_t,
    reduceop: ReduceOp = ReduceOp.SUM,
    algorithm: allreduceAlgorithm = allreduceAlgorithm.RING,
    tag: int = 0,
) -> None:
    """Combine every `sendbuf` in every `recvbuf`. The size chooses the algorithm."""
    comm, op = context._group(tag), op_name(reduceop)
    member(algorithm, allreduceAlgorithm)
    comm.all_reduce(filled(recvbuf, sendbuf, size, datatype), op, timeout=context._seconds)


@_raising_runtime_errors
def reduce(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: glooDataType_t,
    reduceop: ReduceOp = ReduceOp.SUM,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Combine every `sendbuf` in the root's `recvbuf`. The others' is ignored."""
    comm, op = context._group(tag), op_name(reduceop)
    target = recvbuf if _is_root(context, root) else sendbuf
    comm.reduce(filled(target, sendbuf, size, datatype), root, op, timeout=context._seconds)


@_raising_runtime_errors
def broadcast(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: glooDataType_t,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Put the root's `sendbuf` in every `recvbuf`. The others' is ignored."""
    comm = context._group(tag)
    source = sendbuf if _is_root(context, root) else recvbuf
    comm.broadcast_into(filled(recvbuf, source, size, datatype), root, timeout=context._seconds)


@_raising_runtime_errors
def allgather(
    context: Context, sendbuf: int, recvbuf: int, size: int, datatype: glooDataType_t, tag: int = 0
) -> None:
    """Put every `sendbuf`, of `size` elements, in every `recvbuf` in rank order."""
    comm = context._group(tag)
    out = view(recvbuf, size * context.size, datatype)
    own = view(sendbuf, size, datatype)
    comm.all_gather_into(out, own, timeout=context._seconds)


allgatherv = allgather
"""Another name for `allgather`."""


@_raising_runtime_errors
def gather(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    datatype: glooDataType_t,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Put every `sendbuf`, of `size` elements, in the root's `recvbuf` in rank order."""
    comm = context._group(tag)
    own = view(sendbuf, size, datatype)
    out = view(recvbuf, size * context.size, datatype) if _is_root(context, root) else None
    comm.gather_into(out, own, root, timeout=context._seconds)


@_raising_runtime_errors
def scatter(
    context: Context,
    sendbuf: Sequence[int],
    recvbuf: int,
    size: int,
    datatype: glooDataType_t,
    root: int = 0,
    tag: int = 0,
) -> None:
    """Put the root's `sendbuf[r]` in rank r's `recvbuf`. The others' list is ignored."""
    comm = context._group(tag)
    out = view(recvbuf, size, datatype)
    addresses = sendbuf if _is_root(context, root) else ()
    parts = [view(address, size, datatype) for address in addresses]
    comm.scatter_into(out, parts, root, timeout=context._seconds)


@_raising_runtime_errors
def reduce_scatter(
    context: Context,
    sendbuf: int,
    recvbuf: int,
    size: int,
    recvElems: Sequence[int],
    datatype: glooDataType_t,
    reduceop: ReduceOp = ReduceOp.SUM,
) -> None:
    """Combine every `sendbuf`, of `size` elements, and give rank r the next `recvElems[r]`."""
    comm, op = context._group(0), op_name(reduceop)
    if len(recvElems) != context.size:
        raise ValueError(f"recvElems has {len(recvElems)} entries for {context.size} ranks")
    out = view(recvbuf, recvElems[context.rank], datatype)
    parts = Split(view(sendbuf, size, datatype), recvElems)
    comm.reduce_scatter_into(out, parts, op, timeout=context._seconds)


def _is_root(context: Context, root: int) -> bool:
    return checked_integer("root", operator.index(root), 0, context.size - 1) == context.rank
