"""Error feedback at the ends of each dtype's range, and when it is interrupted."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.interrupts import every_interrupt

from tensorwire import codecs
from tensorwire.codecs import Cast, Quantize, TopK

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


class Signs(codecs.Codec):
    error_feedback = True

    def encode(self, array):
        return array > 0, abs(array).max()

    def decode(self, payload, shape):
        return np.where(payload[0], payload[1], -payload[1])


class CastWithFeedback(Cast):
    error_feedback = True


WITH_FEEDBACK = [
    TopK(0.05),
    Quantize(1, 8, error_feedback=True),
    Quantize(1, 8, stochastic=True, seed=0, error_feedback=True),
    Quantize(8, error_feedback=True),
    Signs(),
]


def stream(codec, values):
    encoder = codecs.Encoder(codec)
    return np.array([codecs.decode(encoder.encode(x), codec) for x in values])


@pytest.mark.parametrize("codec", WITH_FEEDBACK, ids=lambda codec: codec.name)
@pytest.mark.parametrize("dtype", FLOATS)
def test_finite_values_stay_finite(codec, dtype):
    x = (np.linspace(-1, 1, 40) * float(ml_dtypes.finfo(dtype).max)).astype(dtype)
    assert np.isfinite(stream(codec, [x] * 60)).all()


@pytest.mark.parametrize("bits", [1, 2])
def test_random_rounding_does_not_make_the_remainder_explode(bits):
    given = np.random.default_rng(0).standard_normal((100, 512), np.float32)
    codec = Quantize(bits, stochastic=True, seed=0, error_feedback=True)
    assert abs(stream(codec, given)).max() < 100


def test_a_sum_that_the_codec_cannot_carry_is_not_sent():
    assert np.isfinite(stream(CastWithFeedback(), [np.float32([65519, 1])] * 5)).all()


def test_what_float16_cannot_carry_at_once_arrives_later():
    given = [np.full(10, 30_000, np.float16)] * 20 + [np.zeros(10, np.float16)] * 150
    arrived = stream(TopK(k=1), given).astype(float)
    assert arrived.max() == 65504
    assert (arrived[:20].sum(axis=0) > 0).all()  # Reaching the limit costs no element its turn.
    assert arrived.sum(axis=0).tolist() == [600_000] * 10


def test_a_remainder_of_another_dtype_is_no_way_to_infinity():
    feedback = codecs.ErrorFeedback()
    feedback.held_back[()] = np.array([1e300, -np.inf, 1e300])
    message, _ = feedback.encode(np.float32([1, 1, -np.inf]), TopK(k=3))
    greatest = np.finfo("f4").max
    assert codecs.decode(message).tolist() == [greatest, -greatest, -np.inf]


@pytest.mark.parametrize("codec", WITH_FEEDBACK, ids=lambda codec: codec.name)
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_arrive_and_do_not_spoil_later_messages(codec, dtype):
    x = np.linspace(-1, 1, 40).astype(dtype)
    bad = x.copy()
    bad[:3] = np.nan, np.inf, -np.inf
    arrived = stream(codec, [x, x, bad, x, x])
    assert not np.isfinite(arrived[2, :3]).any() and np.isfinite(arrived[3:]).all()


def test_an_encode_that_is_interrupted_holds_nothing_back():
    x, (encoder, undisturbed) = np.float32([5, 3, 2]), map(codecs.Encoder, [TopK(k=1)] * 2)
    settings = np.geterr()
    for interrupt in every_interrupt():
        messages = []
        with interrupt:
            messages += [encoder.encode(x)]
        for message in [*messages, encoder.encode(x)]:
            assert (codecs.decode(message) == codecs.decode(undisturbed.encode(x))).all()
        assert np.geterr() == settings


def test_flushed_denormals_cost_no_more_than_the_denormals():
    import torch

    for dtype in FLOATS:
        tiny = float(ml_dtypes.finfo(dtype).tiny)
        scales = np.repeat([2.0**-6, 0.5, 4, 2**12], 1024) * tiny
        x = (np.tile(np.linspace(-1, 1, 512), 8) * scales).astype(dtype)
        for codec in Cast(), Cast("bfloat16"), Quantize(8, error_feedback=True), TopK(1.0):
            usual = stream(codec, [x])
            assert torch.set_flush_denormal(True)
            try:
                flushed = stream(codec, [x, x])
            finally:
                torch.set_flush_denormal(False)
            assert np.isfinite(flushed).all()
            assert abs(flushed[0].astype(float) - usual[0].astype(float)).max() <= 2 * tiny


def test_a_pickled_encoder_keeps_what_it_held_back():
    """Version 0.1 wrote the file, from `Encoder(TopK(k=1))` after `{"w": [4, 3, 2]}`."""
    encoder = pickle.loads(Path(__file__).with_name("encoder-0.1.pickle").read_bytes())
    for expected in [0, 3, 0], [0, 0, 2]:
        assert codecs.decode(encoder.encode({"w": np.zeros(3, "f4")}))["w"].tolist() == expected
        encoder = pickle.loads(pickle.dumps(encoder))
