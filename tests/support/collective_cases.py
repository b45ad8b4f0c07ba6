"""Each collective's arguments and what NumPy says of its result, for real and simulated ranks."""

import gc
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import tensorwire as tw

REDUCTIONS = ("all_reduce", "reduce", "scan", "exclusive_scan")
REDUCTIONS += ("reduce_scatter", "reduce_scatter_into")
MOVES = ("barrier", "broadcast", "broadcast_into", "broadcast_tree", "gather", "all_gather")
MOVES += ("scatter", "all_to_all", "gather_into", "all_gather_into", "scatter_into")
MOVES += ("all_to_all_into",)
FORMS = REDUCTIONS + MOVES
_METHODS = {"exclusive_scan": "scan", "broadcast_tree": "broadcast_into"}
# Small whole numbers, so that the order of the operands cannot change a result.
_NOISE = np.random.default_rng(0).integers(0, 64, 100_003, np.uint8)


@dataclass(frozen=True)
class Case:
    """`count` elements in all. Where each rank has a part, `uneven` makes a list of any sizes."""

    form: str
    size: int
    count: int
    root: int = 0
    dtype: str = "float32"
    op: str = "sum"
    uneven: bool = False
    seed: int = 0

    @classmethod
    def draw(cls, random, form, size, nbytes):
        dtype, op = random.choice(
            [("float32", "sum"), ("float16", "mean"), ("float64", "mean"), ("uint8", "max")]
        )
        count = nbytes // np.dtype(dtype).itemsize + random.randrange(size + 1) * bool(nbytes)
        root, uneven = random.randrange(size), random.random() < 0.5
        return cls(form, size, count, root, dtype, op, uneven, random.randrange(1000))

    @property
    def method(self):
        return _METHODS.get(self.form, self.form)

    @cached_property
    def data(self):
        """A row for each rank. A sum of those in float16 would overflow."""
        length = self.count + 7 * self.size
        noise = _NOISE[self.seed :][:length].astype(self.dtype)
        noise = np.resize(noise * (1024 if self.dtype == "float16" else 1), length)
        return [noise[7 * rank :][: self.count] for rank in range(self.size)]

    @cached_property
    def total(self):
        return self.reduced(self.size)

    def reduced(self, ranks):
        lowest = np.iinfo(self.dtype).min if "int" in self.dtype else -np.inf
        total = np.full(self.count, lowest if self.op == "max" else 0, float)
        for row in self.data[:ranks]:
            (np.maximum if self.op == "max" else np.add)(total, row, out=total)
        return (total / ranks if self.op == "mean" and ranks else total).astype(self.dtype)

    @cached_property
    def _ends(self):
        if not self.uneven:
            return [self.count // self.size * rank for rank in range(self.size + 1)]
        random = np.random.default_rng(self.seed)
        places = random.integers(0, self.count + 1, self.size)  # Repeats make empty parts.
        return [0, *sorted(random.choice(places, self.size - 1)), self.count]

    def part(self, array, rank):
        return array[self._ends[rank] : self._ends[rank + 1]]

    def parts(self, array):
        return [self.part(array, rank) for rank in range(self.size)]

    def call(self, rank, keep=np.array):
        """The arguments and the result. `keep` copies an array to where the call will find it."""
        root, op, data, ranks = self.root, self.op, self.data, range(self.size)
        mine, is_root = data[rank], rank == root

        def joined(parts):
            return parts if self.uneven else np.concatenate(parts)

        def given(value):
            return [*map(keep, value)] if isinstance(value, list) else keep(value)

        def blank(value):
            return (
                [*map(blank, value)] if isinstance(value, list) else keep(np.full_like(value, 99))
            )

        def fills(result, x, *more):
            return (None if result is None else blank(result), x, *more), result

        def own():
            return keep(self.part(mine, rank))

        def cut():
            return given(joined(self.parts(mine)))

        def diagonal():
            return [self.part(data[other], other) for other in ranks]

        def column():
            return [self.part(row, rank) for row in data]

        return {
            "barrier": lambda: ((), None),
            "all_reduce": lambda: ((keep(mine), op), self.total),
            "reduce": lambda: ((keep(mine), root, op), self.total if is_root else mine),
            "scan": lambda: ((keep(mine), op, False), self.reduced(rank + 1)),
            "exclusive_scan": lambda: ((keep(mine), op, True), self.reduced(rank)),
            "reduce_scatter": lambda: (
                (keep(mine), op),
                np.array_split(self.total, self.size)[rank],
            ),
            "reduce_scatter_into": lambda: fills(self.part(self.total, rank), cut(), op),
            "broadcast": lambda: ((keep(mine), root), data[root]),
            "broadcast_into": lambda: ((keep(mine), root), data[root]),
            "broadcast_tree": lambda: (([keep(mine)], root), [data[root]]),
            "gather": lambda: ((own(), root), diagonal() if is_root else None),
            "all_gather": lambda: ((own(),), diagonal()),
            "scatter": lambda: ((given(self.parts(mine)), root), self.part(data[root], rank)),
            "all_to_all": lambda: ((given(self.parts(mine)),), column()),
            "gather_into": lambda: fills(joined(diagonal()) if is_root else None, own(), root),
            "all_gather_into": lambda: fills(joined(diagonal()), own()),
            "scatter_into": lambda: fills(self.part(data[root], rank), cut(), root),
            "all_to_all_into": lambda: fills(joined(column()), cut()),
        }[self.form]()

    def check(self, comm, blocking=True, keep=np.array):
        arguments, expected = self.call(comm.rank, keep)
        if blocking:
            result = getattr(comm, self.method)(*arguments)
        else:
            result = getattr(comm, f"i{self.method}")(*arguments).wait()
        assert is_same(result, expected), f"rank {comm.rank} is wrong in {self}"


def check_behind_unreceived_messages(comm, forms):
    """They use up what may be buffered. With no budget, even an empty message then has to wait."""
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    values = [np.zeros(16 << 10, np.uint8)] * 64 + [None] * 300
    sends = [comm.isend(value, peer) for peer in others for value in values]
    for form in forms:
        case = Case(form, comm.size, 1 << 19)
        arguments, expected = case.call(comm.rank)
        assert is_same(getattr(comm, case.method)(*arguments, timeout=10), expected), case
    tw.wait_all(sends + [comm.irecv(peer) for peer in others for _ in values])
    comm.barrier()


def is_same(result, expected):
    if isinstance(expected, dict):
        return {*result} == {*expected} and all(is_same(result[k], expected[k]) for k in expected)
    if isinstance(expected, list | tuple):
        return len(result) == len(expected) and all(map(is_same, result, expected))
    if expected is None:
        return result is None
    has_layout = (result.dtype, result.shape) == (expected.dtype, expected.shape)
    return has_layout and result.tobytes() == expected.tobytes()


def shared(array):
    """A copy that the ranks of a host can read in place."""
    copy = tw.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def strided(array):
    return np.repeat(array, 2)[::2]


def python_in(function, *arguments):
    """The names of the Python functions that a call runs, and its result."""
    names = []

    def note(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_name)

    gc.disable()
    sys.setprofile(note)
    try:
        return names, function(*arguments)
    finally:
        sys.setprofile(None)
        gc.enable()
