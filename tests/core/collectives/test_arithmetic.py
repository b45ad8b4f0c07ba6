"""The reduction kernels at the edges of each dtype: rounding, overflow, infinities and NaNs."""

import re

import ml_dtypes
import numpy as np
import pytest

from tensorwire._comm.collectives import arithmetic

FLOAT_OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
INTEGER_OPS = FLOAT_OPS | {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
NARROW_FLOATS = [name for name in ml_dtypes.__all__ if re.match(r"float[468]_", name)]
NARROW_INTEGERS = [name for name in ml_dtypes.__all__ if re.fullmatch(r"u?int[124]", name)]


def operands(name):
    """Every pair of values of a dtype of up to 8 bits; for a wider one, random bit patterns."""
    dtype = np.dtype(name)
    if dtype.itemsize == 1:
        values = np.arange(1 << int(re.search(r"\d", name)[0])).astype("u1")
        return [grid.ravel().view(dtype) for grid in np.meshgrid(values, values)]
    return np.random.default_rng(0).integers(0, 256, (2, 70_001 * dtype.itemsize), "u1").view(dtype)


def test_floats_round_as_numpy_does(run_comm):
    def check(comm):
        np.seterr(all="ignore")
        for name in [*NARROW_FLOATS, "float16", "bfloat16", "float32", "float64"]:
            pair = operands(name)
            for op, ufunc in FLOAT_OPS.items():
                actual = comm.all_reduce(pair[comm.rank].copy(), op).astype("f8")
                np.testing.assert_array_equal(actual, ufunc(*pair).astype("f8"), f"{op} {name}")

    run_comm(2, check)


def test_integers_wrap_as_numpy_does(run_comm):
    def check(comm):
        wide = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
        for name in NARROW_INTEGERS + wide:
            pair = operands(name)
            exact = name if name in wide else "int8"
            for op, ufunc in INTEGER_OPS.items():
                actual = comm.all_reduce(pair[comm.rank].copy(), op).astype(exact)
                expected = ufunc(*(x.astype(exact) for x in pair)).astype(name).astype(exact)
                np.testing.assert_array_equal(actual, expected, f"{op} {name}")

    run_comm(2, check)


def test_long_doubles_keep_their_precision(run_comm):
    def check(comm):
        tiny = np.finfo(np.longdouble).eps
        for dtype in (np.longdouble, np.clongdouble):
            assert comm.all_reduce(np.array([1, tiny][comm.rank], dtype)) - 1 == tiny

    run_comm(2, check)


def test_unaligned_arrays(run_comm):
    def check(comm):
        for count in (7, 20_001):
            x = np.zeros(count * 8 + 1, "u1")[1:].view("f8")
            x[:] = np.arange(count)
            assert np.array_equal(comm.all_reduce(x), np.arange(count) * 2)

    run_comm(2, check)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_mean_does_not_overflow_where_the_sum_would(run_comm, size):
    def check(comm):
        for dtype, large in (("float16", 49152), ("float8_e4m3fn", 256)):
            for count in (8, 80_000):
                x = np.full(count, large, dtype)
                assert (comm.all_reduce(x.copy(), "mean") == large).all()
                assert (comm.reduce(x.copy(), 1, "mean") == large).all()
                assert (comm.reduce_scatter(x, "mean") == large).all()
                assert (comm.scan(x, "mean") == large).all()

    run_comm(size, check)


@pytest.mark.parametrize(
    ("dtype", "op", "identity"),
    [
        ("float32", "min", np.inf),
        ("bfloat16", "max", -np.inf),
        ("float8_e4m3fn", "min", 448),
        ("int64", "max", -(2**63)),
        ("uint64", "min", 2**64 - 1),
        ("uint16", "and", 0xFFFF),
        ("bool", "min", True),
        ("bool", "max", False),
        ("complex64", "prod", 1),
    ],
)
def test_an_exclusive_scan_gives_rank_0_the_identity(run_comm, dtype, op, identity):
    (result,) = run_comm(1, lambda comm: comm.scan(np.zeros(5000, dtype), op, exclusive=True))
    assert result.tolist() == [identity] * 5000


@pytest.mark.parametrize("dtype", arithmetic._TORCH_FLOATS)
def test_the_identities_of_torchs_floats_are_those_that_ml_dtypes_gives(dtype):
    real = np.dtype({"complex32": "float16", "bcomplex32": "bfloat16"}.get(dtype, dtype))
    limits = ml_dtypes.finfo(real)
    has_infinity = np.isinf(np.array(np.inf).astype(real))
    lowest, highest = (-np.inf, np.inf) if has_infinity else (limits.min, limits.max)
    for op, value in {"sum": 0, "prod": 1, "max": lowest, "min": highest}.items():
        parts = [float(value), 0.0] if "complex" in dtype else [float(value)]
        assert arithmetic.identity(op, dtype, 2).tobytes() == np.array(parts * 2, real).tobytes()
