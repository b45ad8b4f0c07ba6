"""The snippets of docs/guides/values.md. tests/core/values runs those for other libraries."""

from dataclasses import make_dataclass
from functools import partial

import numpy as np
from support.manual import run_fragment
from support.ranks import ranks

import tensorwire as tw

SHM = ["shm"]


run = partial(run_fragment, np=np, tw=tw)


def test_a_dataclass_in_a_tree(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 2)
    assert "Trajectory (200, 4)" in output


@ranks(2, paths=SHM)
def test_a_class_with_flatten_and_unflatten(comm, snippets):
    names = run(snippets, comm=comm)
    total = names["total"]
    assert (total.width, total.counts.tolist()) == (0.5, [2, 0, 4])
    got = comm.sendrecv(total, 1 - comm.rank, 1 - comm.rank)
    assert (type(got), got.width, got.counts.tolist()) == (names["Histogram"], 0.5, [2, 0, 4])


@ranks(2, paths=SHM)
def test_upgrading_an_object_of_an_older_class(comm, snippets):
    Batch = tw.register(make_dataclass("Batch", ["x", "weight"] if comm.rank else ["x"]))
    if comm.rank == 0:
        return comm.send(Batch(3), 1)
    names = run(snippets, comm=comm, upgrade=lambda fields: Batch(**fields, weight=1))
    assert names["batch"] == Batch(3, 1)


@ranks(2, paths=SHM)
def test_scattered_slices_of_a_cache(comm, snippets):
    senders = np.arange(1, 49).reshape(2, 6, 4)
    cache = senders * (comm.rank == 0)
    run(snippets, comm=comm, cache=cache, used_blocks=[4, 1], free_blocks=[0, 5])
    if comm.rank == 1:
        assert (cache[:, [0, 5]] == senders[:, [4, 1]]).all() and not cache[:, 1:5].any()
