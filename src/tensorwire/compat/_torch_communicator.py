"""The `TorchCommunicator` of pipeline trainers such as DT-FM and OpenChatKit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensorwire.lowlevel import Library


class TorchCommunicator:
    """Calls on a `torch.distributed` group, with ranks numbered within that group.

    `to_global_rank` turns those into the world's. GPU tensors are ordered with `stream`, a torch or
    CuPy stream, or else with the current one. A group of the "tensorwire" backend stages them; for
    one that cannot take them, such as gloo's, they are copied to and from the CPU.
    """

    __module__ = "tensorwire.compat"

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        to_global_rank: Callable[[int], int] = lambda rank: rank,
        dp_rank: int | None = None,
        comm_group_size: int | None = None,
    ) -> None:
        self.process_group = process_group
        self.to_global_rank = to_global_rank
        self.dp_rank = dp_rank
        self.comm_group_size = comm_group_size

    def barrier(self) -> None:
        """Wait until every rank of the group has called it."""
        dist.barrier(group=self.process_group)

    def send(self, tensor: Tensor, dst: int, stream: object = None) -> None:
        """Send `tensor` to rank `dst`."""
        with self._carrying(stream, [tensor], []) as (x,):
            dist.send(x, self.to_global_rank(dst), group=self.process_group)

    def recv(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Fill `tensor` from rank `src`."""
        with self._carrying(stream, [], [tensor]) as (x,):
            dist.recv(x, self.to_global_rank(src), group=self.process_group)

    def isend(self, tensor: Tensor, dst: int, stream: object = None) -> Any:
        """Start a `send`, and return an object with `wait()` and `is_completed()`."""
        with self._carrying(stream, [tensor], []) as (x,):
            return dist.isend(x, self.to_global_rank(dst), group=self.process_group)

    def irecv(self, tensor: Tensor, src: int, stream: object = None) -> Any:
        """Start a `recv`, and return an object with `wait()` and `is_completed()`."""
        with _on(stream, tensor):
            x = self._carrier(tensor)
            work = dist.irecv(x, self.to_global_rank(src), group=self.process_group)
            return work if x is tensor else _Upload(work, tensor, x)

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Fill `tensor` with that of rank `src`."""
        with self._carrying(stream, [], [tensor]) as (x,):
            dist.broadcast(x, self.to_global_rank(src), group=self.process_group)

    def reduce(
        self, tensor: Tensor, dst: int, stream: object = None, op: Any = dist.ReduceOp.SUM
    ) -> None:
        """Combine every rank's `tensor` in that of rank `dst`."""
        with self._carrying(stream, [], [tensor]) as (x,):
            dist.reduce(x, self.to_global_rank(dst), op, group=self.process_group)

    def all_reduce(
        self, tensor: Tensor, stream: object = None, op: Any = dist.ReduceOp.SUM
    ) -> None:
        """Combine every rank's `tensor` in place."""
        with self._carrying(stream, [], [tensor]) as (x,):
            dist.all_reduce(x, op, group=self.process_group)

    def gather(
        self, tensor: Tensor, gather_list: Sequence[Tensor] | None, dst: int, stream: object = None
    ) -> None:
        """Put rank r's `tensor` in `gather_list[r]` of rank `dst`. The others' list is ignored."""
        root = self.to_global_rank(dst)
        targets = gather_list if gather_list and root == dist.get_rank() else []
        with self._carrying(stream, [tensor], targets) as (x, *outs):
            dist.gather(x, outs or None, root, group=self.process_group)

    def all_gather(
        self, tensor: Tensor, output_tensor_list: Sequence[Tensor], stream: object = None
    ) -> None:
        """Put rank r's `tensor` in every rank's `output_tensor_list[r]`."""
        with self._carrying(stream, [tensor], output_tensor_list) as (x, *outs):
            dist.all_gather(outs, x, group=self.process_group)

    def all_to_all(
        self,
        output_tensor_list: Sequence[Tensor],
        input_tensor_list: Sequence[Tensor],
        stream: object = None,
    ) -> None:
        """Put rank s's `input_tensor_list[r]` in rank r's `output_tensor_list[s]`."""
        inputs = len(input_tensor_list)
        with self._carrying(stream, input_tensor_list, output_tensor_list) as both:
            dist.all_to_all(both[inputs:], both[:inputs], group=self.process_group)

    def _carrier(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            backends = dist.get_backend_config(self.process_group)
            if "cuda:" not in backends or "cuda:gloo" in backends:
                return tensor.detach().cpu().contiguous()
        return tensor

    @contextlib.contextmanager
    def _carrying(
        self, stream: object, read: Sequence[Tensor], written: Sequence[Tensor]
    ) -> Iterator[list[Tensor]]:
        """Yield what the group is to be given for these tensors, and afterwards write back."""
        with _on(stream, *read, *written):
            carriers = [self._carrier(tensor) for tensor in (*read, *written)]
            yield carriers
            _write_back(written, carriers[len(read) :])


def _write_back(tensors: Sequence[Tensor], carriers: Sequence[Tensor]) -> None:
    for tensor, carrier in zip(tensors, carriers, strict=True):
        if carrier is not tensor:
            tensor.detach().copy_(carrier)


def _on(stream: object, *tensors: Tensor) -> contextlib.AbstractContextManager[object]:
    gpu = Library.of(tensors[0]).gpu_of(tensors[0]) if tensors and stream is not None else None
    return contextlib.nullcontext() if gpu is None else torch.cuda.stream(gpu.stream(stream))


class _Upload:
    """A receive into a copy on the CPU. The first `wait` to succeed uploads it."""

    def __init__(self, work: Any, tensor: Tensor, carrier: Tensor) -> None:
        self._work, self._tensor = work, tensor
        self._carrier: Tensor | None = carrier
        self._stream = torch.cuda.current_stream(tensor.device.index)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._carrier is not None:
            # Gloo's second wait is for a second message, so a failed upload must not repeat it.
            if self._work is not None:
                self._work.wait(timeout)
                self._work = None
            with torch.cuda.stream(self._stream):
                self._tensor.detach().copy_(self._carrier)
            self._carrier = None
        return True

    def is_completed(self) -> bool:
        return (self._work is None or self._work.is_completed()) and self.wait()
