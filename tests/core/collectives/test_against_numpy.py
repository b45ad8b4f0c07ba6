"""Every collective on arrays, over generated dtypes, ops, sizes and strides, against NumPy."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorwire import lowlevel
from tensorwire._comm.collectives.steps import SMALL_BYTES, WORKING_BYTES

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
OPS_BY_DTYPE = {
    **dict.fromkeys(FLOATS, ("sum", "prod", "min", "max", "mean")),
    **dict.fromkeys(INTEGERS, ("sum", "prod", "min", "max", "and", "or", "xor")),
    **dict.fromkeys(["complex64", "complex128"], ("sum", "prod", "mean")),
}
UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Case(NamedTuple):
    dtype: str
    op: str
    shape: tuple
    layout: int
    root: int
    blocking: bool

    def data(self, rank):
        """Small whole numbers, so that the order of the operands cannot change a result."""
        random = np.random.default_rng([rank, self.layout, *self.shape])
        values = random.integers(-2, 3, self.shape, np.int8)
        if self.op == "prod":
            values = np.where(values == 0, 1, values)
        if "complex" in self.dtype:
            values = values + 1j * random.integers(-1, 2, self.shape, np.int8)
        return np.asarray(values > 0 if self.dtype == "bool" else values).astype(self.dtype)

    def array(self, rank, values=None):
        """The data with strides that differ from one rank to the next."""
        values = self.data(rank) if values is None else values
        layout = (self.layout + rank) % 4 if self.layout and values.ndim else 0
        if layout == 1:
            return np.asfortranarray(values)
        if layout == 2:
            return values[::-1].copy()[::-1]
        return np.repeat(values, 2, -1)[..., ::2] if layout == 3 else values

    def reduced(self, ranks):
        total = functools.reduce(UFUNCS[self.op], map(self.data, range(ranks)))
        if self.op != "mean":
            return total
        if "complex" in self.dtype:
            return total.real / ranks + 1j * (total.imag / ranks)
        return (total.astype("f8") / ranks).astype(self.dtype)

    def call(self, comm, name, *args):
        if self.blocking:
            return getattr(comm, name)(*args)
        return getattr(comm, f"i{name}")(*args).wait()


@st.composite
def cases(draw, size):
    dtype = draw(st.sampled_from(list(OPS_BY_DTYPE)))
    # Around each point where the algorithm or the number of pieces changes.
    nbytes = draw(st.sampled_from([0, 64, SMALL_BYTES, SMALL_BYTES * size, 2 * WORKING_BYTES]))
    columns = draw(st.sampled_from([(), (1,), (3,), (2, 2)]))
    rows = nbytes // np.dtype(dtype).itemsize // int(np.prod(columns))
    return Case(
        dtype,
        draw(st.sampled_from(OPS_BY_DTYPE[dtype])),
        (max(0, rows + draw(st.integers(-1, size + 1))), *columns),
        draw(st.integers(0, 4)),
        draw(st.integers(0, size - 1)),
        draw(st.booleans()),
    )


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(actual, expected), f"{actual} is not {expected}"


def all_reduce(comm, case):
    x = case.array(comm.rank)
    assert case.call(comm, "all_reduce", x, case.op) is x
    same(x, case.reduced(comm.size))


def reduce(comm, case):
    x = case.array(comm.rank)
    assert case.call(comm, "reduce", x, case.root, case.op) is x
    same(x, case.reduced(comm.size) if comm.rank == case.root else case.data(comm.rank))


def scan(comm, case):
    x = case.array(comm.rank)
    assert case.call(comm, "scan", x, case.op) is x
    same(x, case.reduced(comm.rank + 1))


def exclusive_scan(comm, case):
    x = case.call(comm, "scan", case.array(comm.rank), case.op, True)
    if comm.rank:
        same(x, case.reduced(comm.rank))
    else:
        same(UFUNCS[case.op](x, case.data(0)), case.data(0))


def reduce_scatter(comm, case):
    x = case.array(comm.rank)
    part = case.call(comm, "reduce_scatter", x, case.op)
    same(part, np.array_split(case.reduced(comm.size), comm.size)[comm.rank])
    same(x, case.data(comm.rank))


def broadcast(comm, case):
    x = case.array(comm.rank)
    same(case.call(comm, "broadcast", x, case.root), case.data(case.root))
    assert case.call(comm, "broadcast_into", x, case.root) is x
    same(x, case.data(case.root))


def exchange_values(comm, case):
    everyone = [case.data(rank) for rank in range(comm.size)]
    mine = case.array(comm.rank)
    gathered = case.call(comm, "gather", mine, case.root)
    if comm.rank == case.root:
        same(np.stack(gathered), np.stack(everyone))
    assert (gathered is None) == (comm.rank != case.root)
    same(np.stack(case.call(comm, "all_gather", mine)), np.stack(everyone))
    parts = np.array_split(mine, comm.size)
    for_me = [np.array_split(values, comm.size)[comm.rank] for values in everyone]
    same(case.call(comm, "scatter", parts, case.root), for_me[case.root])
    same(np.stack(case.call(comm, "all_to_all", parts)), np.stack(for_me))


def exchange_into(comm, case):
    """Parts of uneven sizes, some of them empty, as separate arrays and as cuts of one."""
    rank, size = comm.rank, comm.size
    cuts = np.sort(np.random.default_rng(case.shape).integers(0, case.shape[0] + 1, size - 1))
    parts = [np.split(case.data(r), cuts) for r in range(size)]
    counts = [part.size for part in parts[0]]
    mine = case.array(rank)
    diagonal = np.concatenate([parts[r][r] for r in range(size)])

    def perform(name, out, *args):
        result = getattr(comm, name if case.blocking else f"i{name}")(out, *args)
        assert (result if case.blocking else result.wait()) is out

    def blank(like):
        return case.array(rank, np.ones_like(like))

    def cut(array):
        return np.split(array, cuts) if case.root % 2 else lowlevel.Split(array, counts)

    perform("all_gather_into", cut(out := blank(mine)), parts[rank][rank])
    same(out, diagonal)
    perform("gather_into", cut(out := blank(mine)), parts[rank][rank], case.root)
    same(out, diagonal if rank == case.root else blank(mine))
    perform("scatter_into", out := blank(parts[0][rank]), cut(mine), case.root)
    same(out, parts[case.root][rank])
    perform("reduce_scatter_into", out := blank(parts[0][rank]), cut(mine), case.op)
    same(out, np.split(case.reduced(size), cuts)[rank])
    for_me = np.concatenate([parts[r][rank] for r in range(size)])
    perform("all_to_all_into", lowlevel.Split(out := blank(for_me)), cut(mine))
    same(out, for_me)


def check_each(comm, check, batch):
    for case in batch:
        try:
            check(comm, case)
        except AssertionError as error:
            raise AssertionError(case) from error


@functools.cache  # The same for every check.
def draw_cases(size, count):
    """Drawn beforehand, so that one set of ranks serves them all."""
    drawn = []

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(size))
    def collect(case):
        drawn.append(case)

    collect()
    return drawn


CHECKS = [all_reduce, reduce, scan, exclusive_scan, reduce_scatter, broadcast]
CHECKS += [exchange_values, exchange_into]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("check", CHECKS)
def test_agrees_with_numpy(run_comm, check, size):
    run_comm(size, check_each, check, draw_cases(size, 60))


@pytest.mark.parametrize(
    "env", [{"TENSORWIRE_TRANSPORT": "tcp"}, {"TENSORWIRE_CROSS_MEMORY": "off"}], ids=str
)
@pytest.mark.parametrize("check", CHECKS)
def test_agrees_on_the_other_transports(run_comm, check, env):
    run_comm(3, check_each, check, draw_cases(3, 25), env=env)


@pytest.mark.parametrize("size", [3, 5, 8])
def test_all_reduce_gives_the_same_bits_on_every_rank_and_in_every_run(run_comm, size):
    def reduce_noise(comm):
        random = np.random.default_rng(comm.rank)
        return [
            comm.all_reduce(random.normal(size=count).astype(dtype), op).tobytes()
            for count in (1000, 100_003)
            for dtype in (np.float32, ml_dtypes.bfloat16, np.longdouble)
            for op in ("sum", "mean")
        ]

    first, *others = run_comm(size, reduce_noise) + run_comm(size, reduce_noise)
    assert all(other == first for other in others)


@pytest.mark.parametrize("size", [2, 5])
def test_many_pieces_flow_with_no_budget_to_take_them_in(run_comm, size):
    def check_all(comm):
        case = Case("int32", "sum", (size * WORKING_BYTES + 3,), 0, 1, True)
        for check in (all_reduce, reduce, scan, exclusive_scan, reduce_scatter, broadcast):
            check(comm, case)

    run_comm(size, check_all, env={"TENSORWIRE_BUDGET": "0"})
