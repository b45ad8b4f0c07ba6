"""`ProcessGroup`'s collectives, translated to ours.

After its tensors each takes torch's options object, or else a root, an op and a timeout.
"""

# mypy: disable-error-code="override, assignment"
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor

import tensorwire as tw
from tensorwire.lowlevel import fail_collectives, prepare, run_collective, start_collective
from tensorwire.torch import _sparse
from tensorwire.torch._arguments import (
    Options,
    one_for_each,
    only,
    plain,
    read_options,
    split,
)
from tensorwire.torch._dynamo import opaque
from tensorwire.torch._overlap import check_independent
from tensorwire.torch._profiling import profiled
from tensorwire.torch._work import Collective, Finished

Tensors = Tensor | Sequence[Tensor]

# A step that raises one of these has not started, or has failed the group already.
_WITHOUT_EFFECT = TypeError, ValueError, MemoryError, tw.Error
_REPEATABLE_OPS = frozenset(["min", "max", "and", "or"])


@opaque
class CollectiveMethods(dist.ProcessGroup):
    _comm: tw.Communicator
    _timeout: float
    _sparse_sums: WeakValueDictionary[int, dist.Work]  # By the id of the tensor, which each holds.
    _broken_by: str | None = None

    def _launch(
        self, name: str, batch: list[prepare.Call[Any]], results: list[Tensor], options: Options
    ) -> dist.Work:
        if self._broken_by is not None:
            self._break_group(self._broken_by)
        timeout, has_begun = options.timeout or self._timeout, False
        try:
            with profiled(name):
                if batch and not options.blocking:
                    requests: list[Any] = [None] * len(batch)
                    for index, call in enumerate(batch):
                        requests[index], has_begun = start_collective(self._comm, call), True
                    return Collective(requests, results, timeout)
                for call in batch:
                    run_collective(self._comm, call, timeout)
                    has_begun = True
                return Finished(results)
        except BaseException as error:
            if has_begun or not isinstance(error, _WITHOUT_EFFECT):
                self._break_group(name)
            raise

    def _call(
        self,
        name: str,
        method: str,
        arguments: tuple[Any, ...],
        results: list[Tensor],
        options: Options,
    ) -> dist.Work:
        """`_launch` for one of the communicator's own methods, which remember their plans."""
        if self._broken_by is not None:
            self._break_group(self._broken_by)
        timeout, has_begun = options.timeout or self._timeout, False
        try:
            with profiled(name):
                if options.blocking:
                    getattr(self._comm, method)(*arguments, timeout=timeout)
                    has_begun = True
                    return Finished(results)
                requests: list[Any] = [None]
                requests[0], has_begun = getattr(self._comm, f"i{method}")(*arguments), True
                return Collective(requests, results, timeout)
        except BaseException as error:
            if has_begun or not isinstance(error, _WITHOUT_EFFECT):
                self._break_group(name)
            raise

    def _break_group(self, name: str) -> None:
        """Fail this and every later collective on all ranks.

        A call that broke off has run some of its steps, so this rank's next one could be taken for
        the step that the others are in. If this fails too, the next call does it first.
        """
        self._broken_by = name
        fail_collectives(self._comm, f"the rest of a {name} call that broke off")
        self._broken_by = None

    def barrier(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self._call("barrier", "barrier", (), [], read_options(*args, **kwargs))

    def broadcast(self, tensors: Tensors, *args: Any, **kwargs: Any) -> dist.Work:
        x, options = only(tensors), read_options(*args, **kwargs)
        return self._call("broadcast", "broadcast_into", (x, options.root), [x], options)

    def allreduce(self, tensors: Tensors, *args: Any, **kwargs: Any) -> dist.Work:
        x, options = only(tensors), read_options(*args, **kwargs)
        if not x.is_sparse:
            return self._call("all_reduce", "all_reduce", (x, options.op), [x], options)
        if earlier := self._sparse_sums.get(id(x)):
            earlier.wait()  # The entries are read here and now, not when the call's turn comes.
        call = _sparse.all_reduce(self._comm, x, options.op)
        try:
            work = self._launch("sparse_all_reduce", [call], [x], options)
            self._sparse_sums[id(x)] = work
            work.get_future()  # so that the sum is written even if nobody waits for it
        except tw.Error:
            raise
        except (MemoryError, RuntimeError):  # It may have run, and got no room or thread to sum.
            self._break_group("sparse_all_reduce")
            raise
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], *args: Any, **kwargs: Any) -> dist.Work:
        xs, options = [plain(x) for x in tensors], read_options(*args, **kwargs)
        batch = [prepare.all_reduce(self._comm, x, options.op) for x in xs]
        if options.op not in _REPEATABLE_OPS:
            check_independent([[x] for x in xs], [])
        return self._launch("all_reduce", batch, xs, options)

    def reduce(self, tensors: Tensors, *args: Any, **kwargs: Any) -> dist.Work:
        x, options = only(tensors), read_options(*args, **kwargs)
        return self._call("reduce", "reduce", (x, options.root, options.op), [x], options)

    def gather(self, outputs: list[Any], inputs: Tensors, *args: Any, **kwargs: Any) -> dist.Work:
        outs, options = one_for_each(outputs), read_options(*args, **kwargs)
        return self._call(
            "gather", "gather_into", (outs, only(inputs), options.root), outs, options
        )

    def scatter(self, outputs: Tensors, inputs: list[Any], *args: Any, **kwargs: Any) -> dist.Work:
        out, options = only(outputs), read_options(*args, **kwargs)
        arguments = out, one_for_each(inputs), options.root
        return self._call("scatter", "scatter_into", arguments, [out], options)

    def allgather(
        self, outputs: list[Any], inputs: Tensors, *args: Any, **kwargs: Any
    ) -> dist.Work:
        outs, options = one_for_each(outputs), read_options(*args, **kwargs)
        return self._call("all_gather", "all_gather_into", (outs, only(inputs)), outs, options)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> dist.Work:
        """`outputs[r][i]` gets rank r's `inputs[i]`."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(
                f"each output list must have {len(inputs)} tensors, one for each input"
            )
        outs = [[plain(out) for out in of_rank] for of_rank in outputs]
        batch = [
            prepare.all_gather_into(self._comm, [of_rank[i] for of_rank in outs], plain(x))
            for i, x in enumerate(inputs)
        ]
        check_independent([*zip(*outs, strict=True)], inputs)
        results = [out for of_rank in outs for out in of_rank]
        return self._launch("all_gather", batch, results, read_options(*args, **kwargs))

    def all_gather_single(
        self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any
    ) -> dist.Work:
        out, options = plain(output), read_options(*args, **kwargs)
        return self._call("all_gather", "all_gather_into", (out, plain(input)), [out], options)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> dist.Work:
        outs = [plain(out) for out in outputs]
        batch = [
            prepare.all_gather_into(self._comm, out, plain(x))
            for out, x in zip(outs, inputs, strict=True)
        ]
        check_independent([[out] for out in outs], inputs)
        return self._launch("all_gather", batch, outs, read_options(*args, **kwargs))

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Any], *args: Any, **kwargs: Any
    ) -> dist.Work:
        out, options = only(outputs), read_options(*args, **kwargs)
        arguments = out, one_for_each(inputs), options.op
        return self._call("reduce_scatter", "reduce_scatter_into", arguments, [out], options)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any
    ) -> dist.Work:
        out, options = plain(output), read_options(*args, **kwargs)
        arguments = out, plain(input), options.op
        return self._call("reduce_scatter", "reduce_scatter_into", arguments, [out], options)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> dist.Work:
        outs, options = [plain(out) for out in outputs], read_options(*args, **kwargs)
        batch = [
            prepare.reduce_scatter_into(self._comm, out, plain(x), options.op)
            for out, x in zip(outs, inputs, strict=True)
        ]
        check_independent([[out] for out in outs], inputs)
        return self._launch("reduce_scatter", batch, outs, options)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> dist.Work:
        outs, options = one_for_each(outputs), read_options(*args, **kwargs)
        return self._call(
            "all_to_all", "all_to_all_into", (outs, one_for_each(inputs)), outs, options
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> dist.Work:
        out, x, size = plain(output), plain(input), self._comm.size
        sides = split(out, output_split_sizes, size), split(x, input_split_sizes, size)
        return self._call(
            "all_to_all", "all_to_all_into", sides, [out], read_options(*args, **kwargs)
        )

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
