"""Random programs that are right on gloo, and all that can be seen of each step's outcome.

Every rank draws the same program from one seed. The numbers are small and whole, so the order of
a reduction's operands changes nothing.
"""

import contextlib
import random
import re
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

Op = dist.ReduceOp
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64
DTYPES = *FLOATS, *INTEGERS, torch.bool, torch.complex64
TAKE_COMPLEX = (
    *("broadcast", "all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_single"),
    *("all_gather_coalesced", "scatter", "all_to_all", "all_to_all_single", "transfers"),
)
SHAPES = (), (1,), (0,), (5,), (2, 3), (3, 1, 2), (0, 4), (3000,), (300, 301)
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}

# Gloo takes some tensors for plain memory, and copies others with torch's operators.
PLAIN = "dense", "offset"
SAME_EVERYWHERE = *PLAIN, "permuted"
ANY_LAYOUT = *SAME_EVERYWHERE, "strided"


class Step:
    """One call: its tensors, and what became of them."""

    def __init__(self, seed, group):
        self.dice, self.group = random.Random(seed), group
        self.rank, self.size = group.rank(), group.size()
        self.data = torch.Generator().manual_seed(self.dice.getrandbits(32) + self.rank)
        self.kind = self.pick(*CALLS)
        self.mode = self.pick("grad", "grad", "no_grad", "inference")
        self.dtype, self.shape = self.pick(*DTYPES), self.pick(*SHAPES)
        if self.dtype.is_complex and self.kind not in TAKE_COMPLEX:
            self.dtype = torch.float32
        self.root = self.dice.randrange(self.size)
        self.blocking = self.pick(True, False)
        self.has_grad = self.mode != "inference" and self.dtype in FLOATS and self.pick(True, False)
        self.waits_by = self.pick("wait", "future", "barrier")
        self.tensors, self.leaves, self.notes = [], [], []
        self.work = self.value = None
        self.is_garbage = False

    def pick(self, *choices):
        return self.dice.choice(choices)

    def op(self):
        if self.dtype == torch.complex64:
            return self.pick(Op.SUM, Op.AVG)
        extra = [Op.AVG] if self.dtype in FLOATS else [Op.BAND, Op.BOR, Op.BXOR]
        op = self.pick(Op.SUM, Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, *extra)
        self.notes.append(op.name)
        return op

    def tensor(self, layouts, shape=None, grad=True, leaf=True):
        """It draws as often whatever its shape, so that the ranks' dice stay together."""
        shape = self.shape if shape is None else shape
        layout, source = self.pick(*layouts), self.pick("leaf", "result", "none")
        outer = {"permuted": shape[::-1], "strided": (*shape, 2), "offset": (2, *shape)}
        low, high = (0, 2) if self.dtype in (torch.bool, torch.uint8) else (-1, 3)
        base = torch.randint(low, high, outer.get(layout, shape), generator=self.data)
        base = base.to(self.dtype) * (1 + 1j if self.dtype.is_complex else True)
        if self.has_grad and grad and source != "none":
            self.leaves.append(base.requires_grad_())
            base = base * 1 if source == "result" or not leaf else base
        if layout == "permuted":
            x = base.permute([*range(len(shape))][::-1])
        else:
            x = {"strided": lambda: base[..., 1], "offset": lambda: base[1]}.get(
                layout, lambda: base
            )()
        self.notes.append(layout)
        self.tensors.append((x, base, version_of(x)))
        return x

    def outputs(self, count, layouts=ANY_LAYOUT, shape=None):
        """Some may be one tensor, on some ranks only."""
        outs = [self.tensor(layouts, shape, grad=False) for _ in range(count)]
        one, other = self.dice.randrange(count), self.dice.randrange(count)
        if self.rank in self.pick((), (), (0,), range(self.size)):
            outs[one] = outs[other]
            self.notes.append("aliased")
        return outs

    def inputs(self, count, layouts=ANY_LAYOUT, shape=None):
        xs = [self.tensor(layouts, shape) for _ in range(count)]
        return xs[:1] * count if self.dice.random() < 0.15 else xs

    def rows(self, count):
        return (count, *self.shape[1:]) if self.shape else (count,)

    def start(self):
        with MODES[self.mode]():
            self.work = CALLS[self.kind](self)

    def through_dist(self, function, *args, **kwargs):
        return function(*args, **kwargs, group=self.group, async_op=not self.blocking)

    def finish(self):
        works = self.work if isinstance(self.work, list) else [self.work] * (self.work is not None)
        # These works of gloo's have no future, and write their outputs only when waited for.
        is_lazy = self.kind.startswith(("reduce_scatter", "transfers"))
        with MODES[self.mode]():
            if self.waits_by == "barrier" and not is_lazy:
                dist.barrier(self.group)
            elif self.waits_by == "future" and not is_lazy:
                futures = [w if isinstance(w, torch.Future) else w.get_future() for w in works]
                self.value = [tree_map(seen, future.wait()) for future in futures]
            else:
                for work in works:
                    work.wait()

    def outcome(self):
        title = f"{self.kind} of {self.dtype}{self.shape} among {self.size}, {self.mode}"
        title += f", {self.blocking=}, {self.waits_by}, {self.notes}"
        if self.is_garbage:
            return title, {}
        return title, {
            "memory": [seen(base) for _, base, _ in self.tensors],
            "future": self.value,
            "has new version": [version_of(x) != before for x, _, before in self.tensors],
            "requires grad": [x.requires_grad for x, _, _ in self.tensors],
            "backward": self.backward(),
        }

    def backward(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                sums = [x.sum() for x, _, _ in self.tensors if x.requires_grad]
                if sums:
                    sum(sums).backward()
            except RuntimeError as error:
                return str(error)[:40]
        warned = sorted({re.match(r"[\w:]*", str(one.message))[0] for one in caught})
        if "AVG" in self.notes:  # See `all_reduce`.
            warned = None
        return warned, [None if x.grad is None else seen(x.grad) for x in self.leaves]


def version_of(x):
    return None if x.is_inference() else x._version


def seen(x):
    x = x.detach().to_dense()
    if x.dtype == torch.bool:  # Gloo leaves counts in the bytes of a sum.
        return x.clone(memory_format=torch.contiguous_format).view(torch.uint8).ne(0).numpy()
    return x.to(torch.complex128 if x.is_complex() else torch.float64).clone().numpy()


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def reduced_in_place(step):
    op = step.op()
    # Gloo divides in place, which autograd forbids for a leaf.
    return step.tensor(SAME_EVERYWHERE, leaf=op != Op.AVG), op


@contextlib.contextmanager
def without_autograds_warning():
    usual = torch._C._get_autograd_fallback_mode()
    torch._C._set_autograd_fallback_mode("nothing")
    try:
        yield
    finally:
        torch._C._set_autograd_fallback_mode(usual)


def barrier(step):
    return step.through_dist(dist.barrier)


def broadcast(step):
    return step.through_dist(dist.broadcast, step.tensor(SAME_EVERYWHERE), group_src=step.root)


def broadcast_several(step):
    step.has_grad = False
    xs = [step.tensor(PLAIN) for _ in range(step.pick(2, 3))]
    chosen = options(dist.BroadcastOptions, rootRank=step.root, rootTensor=step.pick(0, 1))
    return step.group.broadcast(xs, chosen)


def all_reduce(step):
    x, op = reduced_in_place(step)
    # Gloo's thread would divide while autograd adds the hook that warns, which can crash.
    is_unsafe = op == Op.AVG and step.group.name() == "gloo"
    with without_autograds_warning() if is_unsafe else contextlib.nullcontext():
        return step.through_dist(dist.all_reduce, x, op)


def all_reduce_several(step):
    xs, op = [step.tensor(PLAIN) for _ in range(step.pick(2, 3))], step.op()
    return step.group.allreduce(xs, Op.SUM if op == Op.AVG else op)  # Gloo divides only the first.


def all_reduce_coalesced(step):
    step.has_grad = False
    xs = step.outputs(step.pick(1, 2, 3)) + step.outputs(1, shape=step.pick(*SHAPES))
    if xs[0].ndim and len(xs[0]) > 1 and step.pick(True, False):
        xs.append(xs[0][1:])
    return step.through_dist(dist.all_reduce_coalesced, xs, step.op())


def all_reduce_sparse(step):
    step.dtype, step.shape, step.has_grad = step.pick(*FLOATS[:2]), step.pick((5,), (4, 3)), False
    xs = [step.tensor(["dense"]).to_sparse(1) for _ in range(step.pick(1, 1, 2))]
    step.tensors = [(x, x, version_of(x)) for x in xs]
    return step.group.allreduce(xs)


def reduce(step):
    step.is_garbage = step.rank != step.root  # Gloo uses the others' tensors as scratch memory.
    x, op = reduced_in_place(step)
    return step.through_dist(dist.reduce, x, op=op, group_dst=step.root)


def all_gather(step):
    outs = step.outputs(step.size)
    x = step.pick(step.tensor(ANY_LAYOUT), outs[step.rank])
    return step.through_dist(dist.all_gather, outs, x)


def all_gather_several(step):
    return step.group.allgather([step.outputs(2 * step.size) for _ in "ab"], step.inputs(2))


def all_gather_single(step):
    step.has_grad = False  # Gloo's thread would write to an output that autograd has marked.
    rows = step.pick(1, 2, 40)
    out = step.tensor(ANY_LAYOUT, step.rows(rows * step.size), grad=False)
    x = step.pick(step.tensor(ANY_LAYOUT, step.rows(rows)), out.chunk(step.size)[step.rank])
    return step.through_dist(dist.all_gather_single, out, x)


def all_gather_coalesced(step):
    shapes = [step.pick(*SHAPES) for _ in range(step.pick(1, 3))]
    outs = [step.outputs(step.size, shape=shape) for shape in shapes]
    xs = [step.tensor(ANY_LAYOUT, shape) for shape in shapes]
    return step.through_dist(dist.all_gather_coalesced, [*map(list, zip(*outs, strict=True))], xs)


def all_gather_single_coalesced(step):
    step.has_grad = False
    outs = step.outputs(2, shape=step.rows(2 * step.size))
    return step.group.allgather_into_tensor_coalesced(outs, step.inputs(2, shape=step.rows(2)))


def gather(step):
    outs, x = step.outputs(step.size), step.tensor(ANY_LAYOUT)
    outs = outs if step.rank == step.root else None
    return step.through_dist(dist.gather, x, outs, group_dst=step.root)


def scatter(step):
    out, xs = step.tensor(PLAIN), step.inputs(step.size, PLAIN)
    xs = xs if step.rank == step.root else None
    return step.through_dist(dist.scatter, out, xs, group_src=step.root)


def reduce_scatter(step):
    shapes = [step.rows(step.pick(1, 2, 2)) for _ in range(step.size)]
    xs = [step.tensor(SAME_EVERYWHERE, shape) for shape in shapes]
    # Gloo reduces the other inputs in copies, and its own in the output.
    out = step.tensor(PLAIN, shapes[step.rank], grad=False)
    xs = [x.contiguous() for x in xs]
    return step.through_dist(dist.reduce_scatter, out, xs, step.op())


def reduce_scatter_single(step):
    x = step.tensor(ANY_LAYOUT, step.rows(2 * step.size))
    out = step.tensor(["dense"] if step.has_grad else ANY_LAYOUT, step.rows(2), grad=False)
    out = step.pick(out, out if step.has_grad else x.chunk(step.size)[step.rank])
    return step.through_dist(dist.reduce_scatter_single, out, x, step.op())


def reduce_scatter_single_coalesced(step):
    step.has_grad = False
    outs, xs = step.outputs(2, shape=step.rows(2)), step.inputs(2, shape=step.rows(2 * step.size))
    chosen = options(dist.ReduceScatterOptions, reduceOp=step.op())
    return step.group.reduce_scatter_tensor_coalesced(outs, xs, chosen)


def all_to_all(step):
    step.has_grad = False  # Gloo's thread would write to outputs that autograd has marked.
    return step.through_dist(dist.all_to_all, step.outputs(step.size), step.inputs(step.size))


def all_to_all_single(step):
    ranks = range(step.size)
    counts = [[step.pick(0, 1, 3) for _ in ranks] for _ in ranks]
    sending, getting = counts[step.rank], [row[step.rank] for row in counts]
    if is_even := step.pick(True, False):
        sending = getting = [2] * step.size
    out, x = (step.tensor(PLAIN, step.rows(sum(rows))) for rows in (getting, sending))
    splits = () if is_even else step.pick((getting, sending), (tuple(getting), tuple(sending)))
    return step.through_dist(dist.all_to_all_single, out, x, *splits)


def transfers(step):
    """Round a ring."""
    out, x, tag = step.tensor(PLAIN), step.tensor(PLAIN), step.dice.getrandbits(31)
    after, before = (step.rank + 1) % step.size, (step.rank - 1) % step.size
    source = step.pick(before, None if x.numel() else before)  # Gloo takes nothing empty from any.
    if step.size == 1:
        return []
    receive = dist.irecv(out, group=step.group, tag=tag, group_src=source)
    return [receive, dist.isend(x, group=step.group, tag=tag, group_dst=after)]


CALLS = {
    call.__name__: call
    for call in (
        *(barrier, broadcast, broadcast_several, reduce, gather, scatter, transfers),
        *(all_reduce, all_reduce_several, all_reduce_coalesced, all_reduce_sparse),
        *(all_gather, all_gather_several, all_gather_single, all_gather_coalesced),
        *(all_gather_single_coalesced, all_to_all, all_to_all_single),
        *(reduce_scatter, reduce_scatter_single, reduce_scatter_single_coalesced),
    )
}
if torch.__version__ < "2.13":  # Its gloo has none.
    del CALLS["all_to_all"]


def play(place, seed, rounds):
    """Return the title and the outcome of each step that this rank had a part in."""
    dice, outcomes = random.Random(seed), []
    ranks = range(place.size)
    shapes = [dice.sample(ranks, dice.randint(1, place.size)) for _ in range(4)]
    groups = [dist.group.WORLD, *map(dist.new_group, shapes)]
    warnings.simplefilter("ignore")
    for _ in range(rounds):
        # These are under way together, each with tensors of its own.
        drawn = [(dice.getrandbits(64), dice.choice(groups)) for _ in range(dice.randint(1, 3))]
        steps = [Step(*one) for one in drawn if isinstance(one[1], dist.ProcessGroup)]
        for stage in Step.start, Step.finish:
            for step in steps:
                with noting(step):
                    stage(step)
        outcomes += [step.outcome() for step in steps]
    return outcomes


@contextlib.contextmanager
def noting(step):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {step.kind} of {step.dtype}{step.shape}, {step.mode}, {step.notes}")
        raise
