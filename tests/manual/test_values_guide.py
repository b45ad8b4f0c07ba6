"""The snippets of docs/guides/values.md. tests/core/values runs those for other libraries."""

from dataclasses import make_dataclass

import numpy as np
from support.ranks import ranks

import tensorwire as tw

SHM = ["shm"]


def run(snippets, comm, **given):
    names = {"comm": comm, "np": np, "tw": tw, **given}
    exec(*snippets, names)
    return names


def test_a_dataclass_in_a_tree(snippets, tensorwire):
    (tensorwire.folder / "app.py").write_text(*snippets)
    job = tensorwire("run", "-n", 2, "app.py")
    assert job.returncode == 0 and "Trajectory (200, 4)" in job.stdout, job.stderr


@ranks(2, paths=SHM)
def test_a_class_with_flatten_and_unflatten(comm, snippets):
    names = run(snippets, comm)
    total = names["total"]
    assert (total.width, total.counts.tolist()) == (0.5, [2, 0, 4])
    got = comm.sendrecv(total, 1 - comm.rank, 1 - comm.rank)
    assert (type(got), got.width, got.counts.tolist()) == (names["Histogram"], 0.5, [2, 0, 4])


@ranks(2, paths=SHM)
def test_upgrading_an_object_of_an_older_class(comm, snippets):
    Batch = tw.register(make_dataclass("Batch", ["x", "weight"] if comm.rank else ["x"]))
    if comm.rank == 0:
        return comm.send(Batch(3), 1)
    names = run(snippets, comm, upgrade=lambda fields: Batch(**fields, weight=1))
    assert names["batch"] == Batch(3, 1)


@ranks(2, paths=SHM)
def test_scattered_slices_of_a_cache(comm, snippets):
    senders = np.arange(1, 49).reshape(2, 6, 4)
    cache = senders * (comm.rank == 0)
    run(snippets, comm, cache=cache, used_blocks=[4, 1], free_blocks=[0, 5])
    if comm.rank == 1:
        assert (cache[:, [0, 5]] == senders[:, [4, 1]]).all() and not cache[:, 1:5].any()
