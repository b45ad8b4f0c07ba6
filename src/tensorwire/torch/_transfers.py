"""Sends and receives in full. `Group` has a shorter way for the usual ones."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

import tensorwire as tw
from tensorwire.torch._arguments import Options
from tensorwire.torch._collectives import only
from tensorwire.torch._profiling import profiled
from tensorwire.torch._runner import Runner
from tensorwire.torch._work import Kind, Transfer

SEND = Kind("send", "SEND")
RECV = Kind("recv", "RECV")
_RECV_FROM_ANY = Kind("recv", "RECVANYSOURCE")
NOT_YET: Any = None
"""A work comes before its request, so that a `MemoryError` leaves no transfer behind."""


def send(runner: Runner, xs: list[Tensor], peer: int, tag: int, _: Options) -> dist.Work:
    with profiled(SEND.name):
        work = Transfer(SEND, NOT_YET, [], runner.timeout, runner.comm)
        work._request = runner.comm.isend(only(xs), peer, tag)
    runner.transfers += 1
    return work


def recv(runner: Runner, outs: list[Tensor], peer: Any, tag: int, _: Options) -> dist.Work:
    with profiled(RECV.name):
        work = Transfer(
            _RECV_FROM_ANY if peer is tw.ANY else RECV, NOT_YET, outs, runner.timeout, runner.comm
        )
        work._request = runner.comm.irecv_into(only(outs), peer, tag)
    runner.transfers += 1
    if _allow_inflight_collective_as_graph_input():
        work.register()
    return work


def recv_from_any(runner: Runner, outs: list[Tensor], tag: int, options: Options) -> dist.Work:
    return recv(runner, outs, tw.ANY, tag, options)
