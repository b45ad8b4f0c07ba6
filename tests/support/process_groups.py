"""Ranks that are in a process group of `torch.distributed`."""

from datetime import timedelta
from difflib import unified_diff
from pprint import pformat

import pytest
from support.forker import Forker

REPLACED = "gloo, replaced"
"""A backend for `run_dist`."""
SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.testing",
    "tensorwire.torch",
]


def keep_if_gloo(place, *groups):
    """Gloo's groups and backends cannot be freed safely, so they last until the rank ends.

    One that is freed resets its connections, and joins its threads. A thread that has finished a
    work may still need the GIL to drop it, or may hold the last reference to its own group.
    """
    place.kept += [group for group in groups if group.name() == "gloo"]


def add_newer_names(dist):
    if not hasattr(dist, "all_gather_single"):  # Their names before torch 2.13.
        dist.all_gather_single = dist.all_gather_into_tensor
        dist.reduce_scatter_single = dist.reduce_scatter_tensor


def _in_group(place, backend, timeout, fn, *args):
    import torch.distributed as dist

    add_newer_names(dist)
    if is_replaced := backend == REPLACED:
        from tensorwire.torch import _replace_gloo

        _replace_gloo.install()
    dist.init_process_group(
        "gloo" if is_replaced else backend,
        f"file://{place.folder}/store",
        timedelta(seconds=timeout),
        world_size=place.size,
        rank=place.rank,
    )
    assert not is_replaced or dist.group.WORLD.name() == "tensorwire"
    place.meet()
    result = fn(place, *args)
    if dist.is_initialized():
        if backend != "tensorwire":
            place.meet()  # gloo drops what is in flight when a rank leaves
        keep_if_gloo(place, *dist.distributed_c10d._world.pg_map)
        dist.destroy_process_group()
    return result


@pytest.fixture(scope="session")
def dist_forker():
    pytest.importorskip("torch")
    with Forker(*SLOW_IMPORTS) as forker:
        yield forker


@pytest.fixture
def run_dist(dist_forker):
    """`run_dist(size, fn, *args)` returns each rank's `fn(place, *args)`, called in a group."""

    def run(size, *call, backend="tensorwire", timeout=100, **options):
        return dist_forker.run(size, _in_group, backend, timeout, *call, **options)

    return run


@pytest.fixture
def as_on_gloo(run_dist):
    """Like `run_dist`, but it runs on gloo and then in its place, and the results must be equal."""

    def run(size, *call, backend=REPLACED, **options):
        expected = run_dist(size, *call, backend="gloo", **options)
        results = run_dist(size, *call, backend=backend, **options)
        lines = (pformat(one).splitlines() for one in (expected, results))
        assert results == expected, "\n".join(unified_diff(*lines, "gloo", "ours", n=0))
        return expected

    return run
