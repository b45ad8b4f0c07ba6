"""The `ray.util.collective` backend gives what Ray's own Gloo backend gives."""

import contextlib

import numpy as np
import pytest
import torch
from ray.util import collective
from ray.util.collective.types import ReduceOp
from support.ray_actors import on, on_all, ship_by_value

import tensorwire as tw

pytestmark = pytest.mark.interop

ship_by_value(__name__)


@contextlib.contextmanager
def joined(actors, backend):
    on_all(actors, lambda rank: collective.init_collective_group(len(actors), rank, backend))
    try:
        yield
    finally:
        on_all(actors, lambda rank: collective.destroy_collective_group())


def every_call(rank, kind):
    """What each call leaves in its outputs."""
    random = np.random.default_rng(rank)

    def new(count):
        return kind(random.integers(1, 5, (count, 2)).astype(np.float32))

    results = {}
    for count in (1, 40_000):
        for op in ReduceOp:
            x, y, z = results[op.name, count] = new(count), new(count), new(count)
            collective.allreduce(x, op=op)
            collective.reduce(y, dst_rank=1, op=op)
            collective.reducescatter(z, [new(count) for _ in range(3)], op=op)
        x, y, *parts = results["moves", count] = [new(count) for _ in range(5)]
        collective.broadcast(x, src_rank=2)
        collective.allgather(parts, new(count))
        collective.barrier()
        for source, target in ((0, 1), (2, 0), (1, 2)):
            if rank == source:
                collective.send(new(count), target)
            if rank == target:
                collective.recv(y, source)
    return {key: np.stack(arrays) for key, arrays in results.items()}


def test_every_call_agrees_with_gloo(actors):
    results = {}
    for backend in ("gloo", "tensorwire"):
        with joined(actors, backend):
            results[backend] = [
                on_all(actors, every_call, kind) for kind in (np.asarray, torch.from_numpy)
            ]
    np.testing.assert_equal(results["tensorwire"], results["gloo"])


def test_the_driver_can_declare_a_group(actors):
    def total(rank):
        x = np.ones(2)
        collective.allreduce(x, "declared")
        return collective.get_rank("declared"), x.tolist()

    collective.create_collective_group(actors, 3, [2, 0, 1], "tensorwire", "declared")
    assert on_all(actors, total) == [(2, [3, 3]), (0, [3, 3]), (1, [3, 3])]
    on_all(actors, lambda rank: collective.destroy_collective_group("declared"))


def test_a_message_that_does_not_fit_raises_and_stays(actors):
    def receive(dtype):
        out = np.zeros(4, dtype)
        collective.recv(out, 0)
        return out.tolist()

    with joined(actors[:2], "tensorwire"):
        on(actors[0], collective.send, np.arange(4, dtype=np.int32).reshape(2, 2), 1)
        with pytest.raises(tw.MismatchError, match=r"int32.*float32"):
            on(actors[1], receive, np.float32)
        assert on(actors[1], receive, np.int32) == [0, 1, 2, 3]
        with pytest.raises(TypeError, match="ReduceOp"):
            on(actors[0], lambda: collective.allreduce(np.ones(1), op="sum"))


def test_an_array_from_the_object_store_is_not_overwritten(actors):
    with (
        joined(actors[:1], "tensorwire"),
        pytest.raises((TypeError, ValueError), match="read-only"),
    ):
        on(actors[0], collective.allreduce, np.ones(1 << 20))
