"""Each codec against the bound that it states."""

import dataclasses
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tensorwire import codecs
from tensorwire.codecs import Cast, Quantize, TopK

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
EVERY_CODEC = [Cast(), Cast("bfloat16"), Quantize(1), Quantize(5, 7, stochastic=True), TopK(0.1)]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
quickly = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def through(codec, value):
    return codecs.decode(codecs.Encoder(codec).encode(value), codec)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def finite_arrays(dtypes=("f2", "f4", "f8")):
    elements = {"allow_nan": False, "allow_infinity": False}
    return hnp.arrays(st.sampled_from(dtypes), st.integers(1, 70), elements=elements)


def check_quantized(x, codec):
    got = through(codec, x)
    assert (got.dtype, got.shape) == (x.dtype, x.shape)
    info = ml_dtypes.finfo(x.dtype)
    # Quartered, so that even the widest range of float64 does not overflow.
    exact, got = (array.reshape(-1).astype(np.float64) / 4 for array in (x, got))
    starts = np.arange(0, x.size, codec.bucket)
    low, high = np.minimum.reduceat(exact, starts), np.maximum.reduceat(exact, starts)
    step = (high - low) / (2**codec.bits - 1)
    rounding = 4 * float(info.eps) * np.maximum(-low, high) + 2 * float(info.smallest_subnormal)
    bound = step * (1 if codec.stochastic else 0.5) + rounding
    assert (np.maximum.reduceat(abs(got - exact), starts) <= bound).all()


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("bits", range(1, 9))
def test_quantize_keeps_its_bound_and_its_size(bits, stochastic):
    for dtype in FLOATS:
        check_quantized(normal(3, 701, dtype=dtype), Quantize(bits, 128, stochastic=stochastic))
    codec = Quantize(bits, stochastic=stochastic)
    x = normal(200_003) * np.logspace(-20, 20, 200_003, dtype=np.float32)
    check_quantized(x, codec)
    assert codec.bytes_in == x.nbytes
    assert codec.bytes_out == -(-x.size // 8) * bits + -(-x.size // 512) * 8


@quickly
@given(finite_arrays(), st.integers(1, 8), st.integers(1, 80), st.booleans())
def test_quantize_keeps_its_bound_from_subnormals_to_the_largest(x, bits, bucket, stochastic):
    check_quantized(x, Quantize(bits, bucket, stochastic=stochastic, seed=0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize_spans_the_whole_range_of_a_dtype(dtype):
    info = ml_dtypes.finfo(dtype)
    tiny = info.smallest_subnormal
    x = np.array([-info.max, 0, info.max, 0, tiny, tiny + tiny], dtype)
    for bits in (1, 3, 8):
        check_quantized(x, Quantize(bits, 3))


def test_stochastic_rounding_is_unbiased_and_repeatable():
    x = np.tile(np.float32([0, 0.1, 0.5, 0.97, 1]), (40_000, 1))
    got = through(Quantize(1, 5, stochastic=True, seed=1), x)
    assert set(np.unique(got)) == {0, 1}
    np.testing.assert_allclose(got.mean(axis=0, dtype="f8"), x[0], atol=0.01)
    assert np.array_equal(got, through(Quantize(1, 5, stochastic=True, seed=1), x))
    assert not np.array_equal(got, through(Quantize(1, 5, stochastic=True, seed=2), x))


def test_nonfinite_numbers_do_not_touch_their_neighbours_in_a_bucket():
    x = normal(2000) + 50
    x[[3, 600, 1999]] = np.nan, np.inf, -np.inf
    x[1024:1536] = np.nan
    finite = np.isfinite(x)
    assert abs(through(Quantize(), x)[finite] - x[finite]).max() <= np.ptp(x[finite]) / 500


def test_a_constant_bucket_is_exact():
    x = np.repeat(np.float32([0.1, -3e38, 1e-44, 7]), 16)
    assert np.array_equal(through(Quantize(1, 16, stochastic=True), x), x)


def test_float16_gives_the_bits_of_numpys_cast():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    ties = [halves + np.uint32(step) for step in (0, 0xFFF, 0x1000, 0x1001)]
    anything = np.random.default_rng(0).integers(0, 2**32, 200_001, np.uint32)
    subnormal_ties = (np.arange(-4100, 4100, dtype=np.float32) * 2**-26).view(np.uint32)
    x = np.concatenate([*ties, anything, subnormal_ties]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    got = through(Cast("float16"), x)
    assert np.array_equal(got.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize(
    ("name", "relative", "absolute", "limit"),
    [("float16", 2**-11, 2**-25, 65520), ("bfloat16", 2**-8, 2**-134, 3.39e38)],
)
@quickly
@given(x=finite_arrays(["f4", "f8"]))
def test_cast_keeps_its_bound(name, relative, absolute, limit, x):
    got, exact = through(Cast(name), x).astype("f8"), x.astype("f8")
    within = abs(exact) < limit
    assert (abs(got - exact) <= np.maximum(relative * abs(exact), absolute))[within].all()
    assert np.isinf(got[abs(exact) / 2 > limit]).all()


def test_cast_halves_float32_and_leaves_16_bits_alone():
    codec, x = Cast(np.float16), normal(100, dtype=ml_dtypes.bfloat16) * 1e30
    x = x.astype(ml_dtypes.bfloat16)
    assert np.array_equal(through(codec, [x, normal(100)])[0], x)
    assert (codec.bytes_in, codec.bytes_out) == (400, 200)


def check_top_k(x, k):
    got = through(TopK(k=k), x)
    sent = got != 0
    assert np.array_equal(got[sent], x[sent])
    assert sent.sum() == min(k, np.count_nonzero(x))
    assert abs(x[~sent]).max(initial=0) <= abs(x[sent]).min(initial=np.inf)


@quickly
@given(finite_arrays(), st.integers(1, 80))
def test_top_k_sends_the_greatest_exactly(x, k):
    check_top_k(x, k)


@pytest.mark.parametrize("k", [1, 3000, 290_000])
def test_top_k_is_exact_on_arrays_large_enough_to_be_sampled(k):
    x = normal(300_000)
    for form in (
        x,
        np.sort(x),
        np.round(x),
        np.ones_like(x),
        np.where(x > 3, x, 0),
        x.astype("f8"),
    ):
        check_top_k(form, k)


def test_top_k_counts_a_fraction():
    for fraction, size, count in [(0.07, 100, 7), (0.001, 10, 1), (1, 10, 10), (0.25, 10, 3)]:
        assert np.count_nonzero(through(TopK(fraction), normal(size))) == count


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", [TopK(0.2), Quantize(2, 16, error_feedback=True)], ids=repr)
def test_error_feedback_delivers_everything_in_the_end(codec, dtype):
    encoder, x = codecs.Encoder(codec), normal(50, dtype=dtype)
    before = x.copy()
    values = [x] * 10 + [np.zeros_like(x)] * 30
    total = sum(codecs.decode(encoder.encode({"g": one}))["g"].astype("f8") for one in values)
    np.testing.assert_allclose(total, 10 * x.astype("f8"), atol=1e-4)
    assert np.array_equal(x, before)


def test_error_feedback_is_for_one_stream_and_one_shape_and_can_be_off():
    codec, x = TopK(k=1), np.float32([3, 2])
    one, forgetful = codecs.Encoder(codec), codecs.Encoder(TopK(k=1, error_feedback=False))
    assert [codecs.decode(one.encode(x)).tolist() for _ in "ab"] == [[3, 0], [0, 4]]
    assert [codecs.decode(forgetful.encode(x)).tolist() for _ in "ab"] == [[3, 0], [3, 0]]
    assert through(codec, x).tolist() == [3, 0]
    assert codecs.decode(one.encode(np.float32([1, 2, 0]))).tolist() == [0, 2, 0]


@pytest.mark.parametrize("codec", [TopK(k=1), Quantize(error_feedback=True)], ids=repr)
def test_a_nan_does_not_linger_in_the_feedback(codec):
    encoder = codecs.Encoder(codec)
    encoder.encode(np.float32([np.nan, np.inf, -np.inf, 1]))
    assert np.isfinite(codecs.decode(encoder.encode(np.ones(4, "f4")))).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", EVERY_CODEC, ids=repr)
def test_nan_infinity_and_zeros_arrive_as_they_are(codec, dtype):
    for size in (12, 70_000):
        x = normal(size, dtype=dtype)
        x[::3], x[1], x[5] = np.nan, np.inf, -np.inf
        got, exact = through(codec, x).astype("f8"), x.astype("f8")
        special = ~np.isfinite(exact)
        np.testing.assert_array_equal(got[special], exact[special])
        assert np.isfinite(got[~special]).all()
        assert not through(codec, np.zeros(size, dtype)).any()


@pytest.mark.parametrize("codec", EVERY_CODEC, ids=repr)
def test_the_tree_comes_back_and_other_leaves_are_untouched(codec):
    others = [np.arange(99) << 40, np.ones(9, bool), np.ones(9, "c8"), np.ones((0, 3), "f4")]
    others += [np.array(0.1), np.float32(0.1), 0.1, None, "text", b"bytes"]
    strided = normal(6, 8, 4).transpose(2, 0, 1)[:, ::2]
    got = through(codec, {("a", 1): (others, strided), "b": []})
    assert [*got] == [("a", 1), "b"] and isinstance(got["a", 1], tuple) and got["b"] == []
    assert all(ours is theirs for ours, theirs in zip(others, got["a", 1][0], strict=True))
    array = got["a", 1][1]
    assert (array.shape, array.dtype, array.flags.writeable) == (strided.shape, np.float32, True)


def test_tensors_come_back_as_tensors():
    import torch

    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = torch.linspace(-1, 1, 600).reshape(20, 30).to(dtype).requires_grad_().T
        got = through(Quantize(), x)
        assert (got.dtype, got.shape, got.requires_grad) == (dtype, x.shape, False)
        torch.testing.assert_close(got, x.detach(), atol=0.01, rtol=0)
    with pytest.raises(TypeError, match=r"value\['g'\].*sparse"):
        through(Quantize(), {"g": torch.eye(3).to_sparse()})


@dataclasses.dataclass(frozen=True)
class FirstColumns(codecs.Codec):
    count: int
    error_feedback = True

    def encode(self, array):
        assert not array.flags.writeable
        return array[:, : self.count]

    def decode(self, payload, shape):
        return np.pad(payload, [(0, 0), (0, shape[1] - self.count)])


def test_a_codec_of_ones_own():
    codec = FirstColumns(1)
    message = codecs.Encoder(codec).encode(np.ones((2, 3), "f2"))
    got = codecs.decode(message, codec)
    assert got.dtype == np.float16 and got.tolist() == [[1, 0, 0]] * 2
    with pytest.raises(ValueError, match="'FirstColumns' is not built in"):
        codecs.decode(message)
    with pytest.raises(ValueError, match=r"shape \(2, 2\) instead of \(2, 3\)"):
        codecs.decode(message, FirstColumns(2))


def test_bad_arguments():
    for make in (
        lambda: Quantize(0),
        lambda: Quantize(9),
        lambda: Quantize(8, 0),
        lambda: Cast("int8"),
        lambda: TopK(0),
        lambda: TopK(5),
        lambda: TopK(float("nan")),
        lambda: TopK(k=0),
        lambda: codecs.decode(np.ones(3)),
    ):
        with pytest.raises(ValueError):
            make()
    for make in (lambda: Quantize(2.5), TopK, lambda: TopK(0.1, k=1), lambda: codecs.Encoder(Cast)):
        with pytest.raises(TypeError):
            make()
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        through(Cast(), loop)


def test_none_of_this_imports_torch():
    program = (
        "import sys, tensorwire, tensorwire.codecs, tensorwire.params\n"
        "assert not {'torch', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)
