"""`ProcessGroup`'s collectives, translated to ours. Tensors are plain, and in torch's lists."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tensorwire.lowlevel import prepare
from tensorwire.torch import _refusals, _sparse
from tensorwire.torch._arguments import Options, split
from tensorwire.torch._overlap import are_entangled, is_expanded
from tensorwire.torch._runner import PREPARED, Method, Runner
from tensorwire.torch._work import Kind

T = TypeVar("T")
Lists = list[list[Tensor]]
Calls = list[prepare.Call[Any]]

_COMBINE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "sum": Tensor.add_,
    "mean": Tensor.add_,
    "prod": Tensor.mul_,
    "min": Tensor.clamp_max_,
    "max": Tensor.clamp_min_,
    "and": Tensor.bitwise_and_,
    "or": Tensor.bitwise_or_,
    "xor": Tensor.bitwise_xor_,
}


def _rows(results: list[Tensor], count: int) -> list[Any]:
    """A single one stands by itself."""
    each = len(results) // count
    return (
        [results[row * each : (row + 1) * each] for row in range(count)] if count > 1 else results
    )


def _chunks(out: Tensor, size: int) -> list[Tensor]:
    return [*out.chunk(size)] if out.ndim and len(out) % size == 0 else [out]


def _chunks_by_rank(outs: list[Tensor], size: int) -> list[Any]:
    chunks = [_chunks(out, size) for out in outs]
    if any(len(parts) != size for parts in chunks):
        return outs
    return _rows([parts[rank] for rank in range(size) for parts in chunks], size)


# Autograd hears of a write where gloo makes it with a torch operator, and not where it is in place.
_BARRIER = Kind("barrier", "BARRIER")
_BROADCAST = Kind("broadcast", "BROADCAST")
_ALL_REDUCE = Kind("all_reduce", "ALLREDUCE")
_BUMPING_ALL_REDUCE = _ALL_REDUCE._replace(bumps_versions=True)
_REDUCE = Kind("reduce", "REDUCE")
_BUMPING_REDUCE = _REDUCE._replace(bumps_versions=True)
_GATHER = Kind("gather", "GATHER", True)
_SCATTER = Kind("scatter", "SCATTER")
_ALL_GATHER = Kind("all_gather", "ALLGATHER", True)
_ALL_GATHER_SINGLE = _ALL_GATHER._replace(value=lambda outs, size: _chunks(outs[0], size))
_ALL_GATHER_COALESCED = Kind("all_gather", "ALLGATHER_COALESCED", True, _rows)
_ALL_GATHER_SINGLE_COALESCED = _ALL_GATHER_COALESCED._replace(value=_chunks_by_rank)
_REDUCE_SCATTER = Kind("reduce_scatter", "REDUCE_SCATTER", True)
_ALL_TO_ALL = Kind("all_to_all", "ALLTOALL", True)
_ALL_TO_ALL_SINGLE = _ALL_TO_ALL._replace(bumps_versions=False)

_barrier = Method.named("barrier")
_broadcast_into = Method.named("broadcast_into")
_all_reduce = Method.named("all_reduce")
_reduce = Method.named("reduce")
_gather_into = Method.named("gather_into")
_scatter_into = Method.named("scatter_into")
_all_gather_into = Method.named("all_gather_into")
_reduce_scatter_into = Method.named("reduce_scatter_into")
_all_to_all_into = Method.named("all_to_all_into")


def only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"this call takes a list of one from each rank, not of {len(items)}")
    return items[0]


def _check(findings: _refusals.Findings) -> None:
    if finding := next(findings, None):
        raise ValueError(finding)


def _dense_copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _through_copies(
    runner: Runner,
    kind: Kind,
    calls: Calls,
    outs: list[Tensor],
    copies: list[Tensor],
    options: Options,
) -> dist.Work:
    """The calls fill `copies`, which then go to `outs` in order, so that the last write stands."""
    if any(map(is_expanded, outs)):
        raise ValueError("an output's elements overlap in memory, as those of an expanded one do")
    devices = {out.device.index for out in outs if out.is_cuda}
    targets = [out.data for out in outs]  # These have versions of their own.

    def write(_: object) -> None:
        with torch.inference_mode():
            for target, copy in zip(targets, copies, strict=True):
                target.copy_(copy)
        # This thread's stream may not be the caller's.
        for device in devices:
            torch.cuda.current_stream(device).synchronize()

    return runner.run_and_write(kind, calls, write, outs, options)


def _fill_parts(
    runner: Runner,
    kind: Kind,
    method: Method,
    plan: Callable[..., prepare.Call[Any]],
    arguments: tuple[Any, ...],
    options: Options,
) -> dist.Work:
    """For a call whose first argument has an output for each rank."""
    outs = arguments[0]
    try:
        return runner.run(kind, method, [arguments], outs, options)
    except ValueError:
        plan(runner.comm, *arguments)
        if not are_entangled([outs]):
            raise
    copies = [*map(_dense_copy, outs)]
    call = plan(runner.comm, copies, *arguments[1:])
    return _through_copies(runner, kind, [call], outs, copies, options)


def _run_all(
    runner: Runner, kind: Kind, calls: Calls, outs: list[Tensor], options: Options
) -> dist.Work:
    return runner.run(kind, PREPARED, [(call,) for call in calls], outs, options)


def _fill_each(
    runner: Runner,
    kind: Kind,
    plan: Callable[[Tensor, Tensor], prepare.Call[Any]],
    outs: list[Tensor],
    xs: list[Tensor],
    options: Options,
) -> dist.Work:
    """For a coalesced call that has one output for each input."""
    if len(outs) != len(xs):
        raise ValueError(f"there are {len(outs)} outputs for {len(xs)} inputs")
    calls = [*map(plan, outs, xs)]
    if len(xs) < 2 or not are_entangled([[out] for out in outs], xs):
        return _run_all(runner, kind, calls, outs, options)
    copies = [*map(_dense_copy, outs)]
    return _through_copies(runner, kind, [*map(plan, copies, xs)], outs, copies, options)


def barrier(runner: Runner, options: Options) -> dist.Work:
    """It implies that all earlier calls are over."""
    if not runner.unwritten:
        return runner.run(_BARRIER, _barrier, [()], [], options)
    earlier = [*runner.unwritten.values()]
    call = prepare.then(prepare.barrier(runner.comm), lambda _: [w.exception() for w in earlier])
    return _run_all(runner, _BARRIER, [call], [], options)


def broadcast(runner: Runner, xs: list[Tensor], options: Options) -> dist.Work:
    if len(xs) == 1 and not options.root_tensor:
        return runner.run(_BROADCAST, _broadcast_into, [(xs[0], options.root)], xs, options)
    _check(_refusals.broadcast(runner.comm, xs, options))
    copy = _dense_copy(source := xs[options.root_tensor])
    call = prepare.broadcast_into(runner.comm, copy, options.root)
    work = _through_copies(runner, _BROADCAST, [call], xs, [copy] * len(xs), options)
    torch.autograd.graph.increment_version([x for x in xs if x is not source])
    return work


def all_reduce(runner: Runner, xs: list[Tensor], options: Options) -> dist.Work:
    kind = _BUMPING_ALL_REDUCE if options.op == "mean" else _ALL_REDUCE
    if len(xs) == 1 and not xs[0].is_sparse:
        return runner.run(kind, _all_reduce, [(xs[0], options.op)], xs, options)
    if len(xs) != 1:
        _check(_refusals.all_reduce(runner.comm, xs, options))
    if xs[0].is_sparse:
        return _sparse.all_reduce(runner, xs, options)
    call = prepare.all_reduce(runner.comm, total := _dense_copy(xs[0]), options.op)
    for x in xs[1:]:
        _COMBINE[options.op](total, x.detach())
    return _through_copies(runner, kind, [call], xs, [total] * len(xs), options)


def all_reduce_coalesced(runner: Runner, xs: list[Tensor], options: Options) -> dist.Work:
    calls = [prepare.all_reduce(runner.comm, x, options.op) for x in xs]
    if len(xs) < 2 or not are_entangled([[x] for x in xs]):
        return _run_all(runner, _BUMPING_ALL_REDUCE, calls, xs, options)
    copies = [*map(_dense_copy, xs)]
    calls = [prepare.all_reduce(runner.comm, copy, options.op) for copy in copies]
    return _through_copies(runner, _BUMPING_ALL_REDUCE, calls, xs, copies, options)


def reduce(runner: Runner, xs: list[Tensor], options: Options) -> dist.Work:
    if options.root_tensor:
        _check(_refusals.reduce(runner.comm, xs, options))
    kind = _BUMPING_REDUCE if options.op == "mean" and runner.comm.rank == options.root else _REDUCE
    return runner.run(kind, _reduce, [(only(xs), options.root, options.op)], xs, options)


def gather(runner: Runner, outs: Lists, xs: list[Tensor], options: Options) -> dist.Work:
    parts = only(outs) if runner.comm.rank == options.root else []
    arguments = parts, only(xs), options.root
    return _fill_parts(runner, _GATHER, _gather_into, prepare.gather_into, arguments, options)


def scatter(runner: Runner, outs: list[Tensor], xs: Lists, options: Options) -> dist.Work:
    parts = only(xs) if runner.comm.rank == options.root else []
    return runner.run(_SCATTER, _scatter_into, [(only(outs), parts, options.root)], outs, options)


def all_gather(runner: Runner, outs: Lists, xs: list[Tensor], options: Options) -> dist.Work:
    """Each list of outputs gets rank 0's inputs, then rank 1's, and so on."""
    if len(xs) == 1:
        arguments, plan = (only(outs), xs[0]), prepare.all_gather_into
        return _fill_parts(runner, _ALL_GATHER, _all_gather_into, plan, arguments, options)
    _check(_refusals.all_gather(runner.comm, outs, xs, options))
    gathered = xs[0].new_empty((runner.size * len(xs), *xs[0].shape))
    call = prepare.all_gather_into(runner.comm, gathered, torch.stack([x.detach() for x in xs]))
    kind = _ALL_GATHER._replace(value=lambda results, _: _rows(results, len(xs)))
    results = [out for parts in outs for out in parts]
    return _through_copies(runner, kind, [call], results, [*gathered] * len(xs), options)


def all_gather_coalesced(
    runner: Runner, outs: Lists, xs: list[Tensor], options: Options
) -> dist.Work:
    """`outs[r][i]` gets rank r's `xs[i]`."""
    if any(len(of_rank) != len(xs) for of_rank in outs):
        raise ValueError(f"each output list must have {len(xs)} tensors, one for each input")

    def plan(flat: list[Tensor]) -> Calls:
        steps = enumerate(xs)
        return [prepare.all_gather_into(runner.comm, flat[i :: len(xs)], x) for i, x in steps]

    calls = plan(results := [out for of_rank in outs for out in of_rank])
    if not are_entangled([*zip(*outs, strict=True)], xs):
        return _run_all(runner, _ALL_GATHER_COALESCED, calls, results, options)
    copies = [*map(_dense_copy, results)]
    return _through_copies(runner, _ALL_GATHER_COALESCED, plan(copies), results, copies, options)


def all_gather_single(runner: Runner, out: Tensor, x: Tensor, options: Options) -> dist.Work:
    return runner.run(_ALL_GATHER_SINGLE, _all_gather_into, [(out, x)], [out], options)


def all_gather_single_coalesced(
    runner: Runner, outs: list[Tensor], xs: list[Tensor], options: Options
) -> dist.Work:
    def plan(out: Tensor, x: Tensor) -> prepare.Call[Any]:
        return prepare.all_gather_into(runner.comm, out, x)

    return _fill_each(runner, _ALL_GATHER_SINGLE_COALESCED, plan, outs, xs, options)


def reduce_scatter(runner: Runner, outs: list[Tensor], xs: Lists, options: Options) -> dist.Work:
    step = only(outs), only(xs), options.op
    return runner.run(_REDUCE_SCATTER, _reduce_scatter_into, [step], outs, options)


def reduce_scatter_single(runner: Runner, out: Tensor, x: Tensor, options: Options) -> dist.Work:
    return runner.run(_REDUCE_SCATTER, _reduce_scatter_into, [(out, x, options.op)], [out], options)


def reduce_scatter_single_coalesced(
    runner: Runner, outs: list[Tensor], xs: list[Tensor], options: Options
) -> dist.Work:
    def plan(out: Tensor, x: Tensor) -> prepare.Call[Any]:
        return prepare.reduce_scatter_into(runner.comm, out, x, options.op)

    return _fill_each(runner, _REDUCE_SCATTER, plan, outs, xs, options)


def all_to_all(runner: Runner, outs: list[Tensor], xs: list[Tensor], options: Options) -> dist.Work:
    plan = prepare.all_to_all_into
    return _fill_parts(runner, _ALL_TO_ALL, _all_to_all_into, plan, (outs, xs), options)


def all_to_all_single(
    runner: Runner, out: Tensor, x: Tensor, out_rows: list[int], rows: list[int], options: Options
) -> dist.Work:
    step = split(out, out_rows, runner.size), split(x, rows, runner.size)
    return runner.run(_ALL_TO_ALL_SINGLE, _all_to_all_into, [step], [out], options)
