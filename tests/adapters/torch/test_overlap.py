"""Tensors of one collective that share memory."""

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed


@pytest.mark.parametrize("count", [4, 400_000])
def test_overlapping_tensors_give_the_right_result_or_raise(run_dist, count):
    def check(place):
        rank, ranks = place.rank, range(place.size)
        for async_op in False, True:
            parts = [torch.full((count,), 10 * rank + r) for r in ranks]
            if work := dist.all_to_all(parts, parts, async_op=async_op):
                work.wait()
            assert all((parts[r] == 10 * r + rank).all() for r in ranks)

        flat = torch.arange(3 * count)
        dist.reduce_scatter_single(flat[1 : count + 1], flat)
        assert torch.equal(flat[1 : count + 1], 3 * torch.arange(3 * count).chunk(3)[rank])

        repeated = [torch.zeros(count)] * 3
        dist.all_gather(repeated, torch.full((count,), float(rank)))
        assert (repeated[0] == 2).all()
        with pytest.raises(ValueError, match="overlap"):
            dist.all_gather([torch.zeros(1).expand(count)] * 3, torch.ones(count))
        grid = torch.zeros(count, 6)
        dist.all_gather(list(grid.chunk(3, dim=1)), torch.full((count, 2), float(rank)))
        assert (grid == torch.tensor([0, 0, 1, 1, 2, 2])).all()

    run_dist(3, check)
