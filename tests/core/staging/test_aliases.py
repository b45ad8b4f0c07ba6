"""Arrays on a GPU that share memory."""

import numpy as np
import pytest
from support.staging import FEW, both_libraries, gpu_ranks, numbers, simulate


@both_libraries
@gpu_ranks(2, torch=True)
def test_overlapping_inputs_are_copies_and_overlapping_outputs_raise(comm, library):
    gpu, rank = simulate(library), comm.rank
    parts = [gpu.holding(numbers(FEW, 2 * rank + peer)) for peer in range(2)]
    comm.all_to_all_into(parts, parts)
    assert all(gpu.holds(parts[peer], numbers(FEW, 2 * peer + rank)) for peer in range(2))

    whole, own = gpu.holding(numbers(2 * FEW)), gpu.holding(numbers(FEW, rank))
    shifted = [gpu.view(whole, lambda x, n=n: x[n : n + FEW]) for n in (0, FEW - 1)]
    for out in [parts[0]] * 2, shifted:
        with pytest.raises(ValueError, match="overlap"):
            comm.all_gather_into(out, own)
    columns = [gpu.view(whole, lambda x, n=n: x[n::2]) for n in range(2)]
    comm.all_gather_into(columns, own)
    assert gpu.holds(whole, np.stack([numbers(FEW, 0), numbers(FEW, 1)], 1).ravel())
