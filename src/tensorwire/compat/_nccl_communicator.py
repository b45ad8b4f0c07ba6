"""The `NCCLCommunicator` of pipeline trainers such as DT-FM and OpenChatKit."""

import importlib
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

import tensorwire as tw
from tensorwire.cuda import NcclCommunicator, load_nccl
from tensorwire.lowlevel import close_after_failure

_OPS = {0: "sum", 1: "prod", 2: "max", 3: "min", 4: "mean"}  # CuPy's NCCL_SUM and the rest.


class NCCLCommunicator:
    """NCCL among the `comm_group_size` ranks that give the same `comm_name`, on GPU `cuda_id`.

    They meet in torch's default store. The calls only enqueue: on `stream`, a CuPy or torch
    stream, or else on the null stream.
    """

    __module__ = "tensorwire.compat"

    def __init__(self, comm_rank: int, cuda_id: int, comm_group_size: int, comm_name: str) -> None:
        load_nccl()
        self.comm_rank, self.comm_group_size = comm_rank, comm_group_size
        self.dist_store = dist.distributed_c10d._get_default_store()
        members = tw.init(comm_rank, comm_group_size, self.dist_store, name=f"group-{comm_name}")
        try:
            self._nccl = NcclCommunicator(members, cuda_id)
        except BaseException:
            close_after_failure(members)
            raise
        self._members = members
        importlib.import_module("cupy.cuda").Device(cuda_id).use()

    @staticmethod
    def barrier() -> None:
        """Wait until every rank of torch's default group has called it."""
        dist.barrier()

    def store_set(self, key: str, value: str) -> None:
        """Set a key in torch's default store."""
        self.dist_store.set(key, value)

    def store_get(self, key: str) -> bytes:
        """Wait for a key in torch's default store, and return what it holds."""
        return self.dist_store.get(key)

    def send(self, tensor: Tensor, dst: int, stream: object = None) -> None:
        """Send `tensor` to rank `dst`."""
        self._nccl.send(tensor, dst, stream=_or_null(stream))

    def recv(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Fill `tensor` from rank `src`."""
        self._nccl.recv(tensor, src, stream=_or_null(stream))

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Fill `tensor` with that of rank `src`."""
        self._nccl.broadcast(tensor, src, stream=_or_null(stream))

    def reduce(self, tensor: Tensor, dst: int, stream: object = None, op: int = 0) -> None:
        """Combine every rank's `tensor` in that of rank `dst`."""
        self._nccl.reduce(tensor, dst, _name_of(op), stream=_or_null(stream))

    def all_reduce(self, tensor: Tensor, stream: object = None, op: int = 0) -> None:
        """Combine every rank's `tensor` in place. `op` is one of CuPy's, such as `NCCL_SUM`."""
        self._nccl.all_reduce(tensor, _name_of(op), stream=_or_null(stream))

    def all_reduce_opt(
        self, tensor: Tensor, buffer: object, stream: object = None, caller: object = None
    ) -> None:
        """Sum `tensor` in place. NCCL needs no `buffer`, so that is left alone."""
        self.all_reduce(tensor, stream)

    def scatter(
        self, tensor: Tensor, scatter_list: Sequence[Tensor] | None, src: int, stream: object = None
    ) -> None:
        """Put `scatter_list[r]` of rank `src` in rank r's `tensor`."""
        self._nccl.scatter(tensor, scatter_list, src, stream=_or_null(stream))

    def gather(
        self, tensor: Tensor, gather_list: Sequence[Tensor] | None, dst: int, stream: object = None
    ) -> None:
        """Put rank r's `tensor` in `gather_list[r]` of rank `dst`. The others' list is ignored."""
        self._nccl.gather(gather_list, tensor, dst, stream=_or_null(stream))

    def all_gather(
        self, tensor: Tensor, output_tensor_list: Sequence[Tensor], stream: object = None
    ) -> None:
        """Put rank r's `tensor` in every rank's `output_tensor_list[r]`."""
        self._nccl.all_gather(output_tensor_list, tensor, stream=_or_null(stream))

    def all_to_all(
        self,
        output_tensor_list: Sequence[Tensor],
        input_tensor_list: Sequence[Tensor],
        stream: object = None,
    ) -> None:
        """Put rank s's `input_tensor_list[r]` in rank r's `output_tensor_list[s]`."""
        self._nccl.all_to_all(output_tensor_list, input_tensor_list, stream=_or_null(stream))

    def close(self) -> None:
        """Wait for the calls so far and for the other members to close. An exit does this too."""
        self._members.close()


def _or_null(stream: object) -> object:
    return 0 if stream is None else stream


def _name_of(op: int) -> str:
    if not isinstance(op, int) or op not in _OPS:
        raise ValueError(f"op must be one of CuPy's, such as cupy.cuda.nccl.NCCL_SUM, not {op!r}")
    return _OPS[op]
