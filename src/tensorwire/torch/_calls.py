"""Every call of a group that moves tensors: its parameters, its operator, and what runs it."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from tensorwire.torch import _collectives as collectives
from tensorwire.torch import _gradients as gradients
from tensorwire.torch import _refusals as refusals
from tensorwire.torch import _transfers as transfers
from tensorwire.torch._arguments import LIST, LISTS, NUMBER, SIZES, TENSOR, Parameter


class Call(NamedTuple):
    operator: str
    """Its name in `torch.ops.c10d`."""
    parameters: tuple[Parameter, ...]
    run: Callable[..., dist.Work]
    faults: Callable[..., refusals.Findings] = refusals.nothing
    record_gradients: Callable[..., None] | None = None
    """None if autograd has no part in it on gloo, or only makes it fail."""


_ONE, _TWO = (LIST,), (LIST, LIST)
_INTO_PARTS, _FROM_PARTS, _SINGLE = (LISTS, LIST), (LIST, LISTS), (TENSOR, TENSOR)

CALLS = {
    "send": Call("send", (LIST, NUMBER, NUMBER), transfers.send),
    "recv": Call("recv_", (LIST, NUMBER, NUMBER), transfers.recv),
    "recv_anysource": Call("recv_any_source_", (LIST, NUMBER), transfers.recv_from_any),
    "barrier": Call("barrier", (), collectives.barrier),
    "broadcast": Call(
        "broadcast_", _ONE, collectives.broadcast, refusals.broadcast, gradients.of_nothing
    ),
    "allreduce": Call(
        "allreduce_", _ONE, collectives.all_reduce, refusals.all_reduce, gradients.of_all_reduce
    ),
    "allreduce_coalesced": Call(
        "allreduce_coalesced_",
        _ONE,
        collectives.all_reduce_coalesced,
        refusals.all_reduce_coalesced,
    ),
    "reduce": Call("reduce_", _ONE, collectives.reduce, refusals.reduce, gradients.of_reduce),
    "gather": Call("gather_", _INTO_PARTS, collectives.gather, refusals.gather),
    "scatter": Call(
        "scatter_", _FROM_PARTS, collectives.scatter, refusals.scatter, gradients.of_nothing
    ),
    "allgather": Call("allgather_", _INTO_PARTS, collectives.all_gather, refusals.all_gather),
    "allgather_coalesced": Call(
        "allgather_coalesced_",
        _INTO_PARTS,
        collectives.all_gather_coalesced,
        refusals.all_gather_coalesced,
    ),
    "all_gather_single": Call("_allgather_base_", _SINGLE, collectives.all_gather_single),
    "all_gather_single_coalesced": Call(
        "allgather_into_tensor_coalesced_", _TWO, collectives.all_gather_single_coalesced
    ),
    "reduce_scatter": Call(
        "reduce_scatter_",
        _FROM_PARTS,
        collectives.reduce_scatter,
        record_gradients=gradients.of_reduce_scatter,
    ),
    "reduce_scatter_single": Call(
        "_reduce_scatter_base_",
        _SINGLE,
        collectives.reduce_scatter_single,
        record_gradients=gradients.of_reduce_scatter_single,
    ),
    "reduce_scatter_single_coalesced": Call(
        "reduce_scatter_tensor_coalesced_", _TWO, collectives.reduce_scatter_single_coalesced
    ),
    "alltoall": Call("alltoall_", _TWO, collectives.all_to_all),
    "all_to_all_single": Call(
        "alltoall_base_", (*_SINGLE, SIZES, SIZES), collectives.all_to_all_single
    ),
}
# The names that torch used before 2.13.
CALLS |= {
    "_allgather_base": CALLS["all_gather_single"],
    "allgather_into_tensor_coalesced": CALLS["all_gather_single_coalesced"],
    "_reduce_scatter_base": CALLS["reduce_scatter_single"],
    "reduce_scatter_tensor_coalesced": CALLS["reduce_scatter_single_coalesced"],
    "alltoall_base": CALLS["all_to_all_single"],
}
