"""Random programs give on us what they give on gloo. `PROGRAMS=n` tries more of them."""

import os

import numpy as np
import pytest
from support.process_groups import REPLACED

torch = pytest.importorskip("torch")
ROUNDS = 150


def play(place, seed):
    from support import torch_programs

    return torch_programs.play(place, seed, ROUNDS)


def is_same(ours, gloos):
    if isinstance(gloos, np.ndarray):
        # Only a mean is not whole. Gloo rounds it to the dtype as we do, but may round twice.
        return np.shape(ours) == gloos.shape and np.allclose(ours, gloos, rtol=0.01, atol=0)
    if isinstance(gloos, list | tuple) and isinstance(ours, list | tuple):
        return len(ours) == len(gloos) and all(map(is_same, ours, gloos))
    return ours == gloos


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 4))))
def test_a_random_program_gives_gloos_results(run_dist, seed):
    size = 2 + seed % 3
    expected = run_dist(size, play, seed, backend="gloo", timeout=30)
    results = run_dist(size, play, seed, backend=REPLACED, timeout=30)
    differences = [
        f"rank {rank}, {title}: {aspect} is {ours[aspect]!s:.150}, not {value!s:.150}".replace(
            "\n", ""
        )
        for rank in range(size)
        for (title, gloos), (_, ours) in zip(expected[rank], results[rank], strict=True)
        for aspect, value in gloos.items()
        if not is_same(ours[aspect], value)
    ]
    assert not differences, "\n".join([f"{len(differences)} differences", *differences[:25]])
    assert len({title.split()[0] for title, _ in expected[0]}) >= 20
