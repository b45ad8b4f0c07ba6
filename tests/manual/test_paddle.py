"""docs/guides/paddle.md."""

import os

import pytest

pytestmark = pytest.mark.interop


def run(place, code, names):
    """With the variables that a launcher sets."""
    store = f"file://{place.folder}/store"
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size), TENSORWIRE_STORE=store)
    exec(code, names)
    place.meet()
    return names


def test_paddle_and_jax_arrays_arrive_as_their_own_kind(interop_forker, snippets):
    def body(place, code):
        import jax
        import paddle

        names = run(place, code, {})
        if place.rank == 1:
            a, b = names["value"]["a"], names["value"]["b"]
            assert isinstance(a, paddle.Tensor) and a.tolist() == [1, 1, 1]
            assert isinstance(b, jax.Array) and b.tolist() == [0, 1, 2]

    interop_forker.run(2, body, *snippets)


@pytest.mark.usefixtures("test_host")  # Paddle's store listens on every interface.
def test_a_paddle_group_passes_round_a_ring_and_serves_paddles_functions(interop_forker, snippets):
    def body(place, ring, wrapped):
        names = run(place, ring, {})
        assert names["x"].tolist() == [(place.rank - 1) % 3] * 4
        assert run(place, wrapped, names)["x"].tolist() == [0 + 1 + 2] * 4

    interop_forker.run(3, body, *snippets)
