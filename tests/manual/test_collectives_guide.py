"""The snippets of docs/guides/collectives.md."""

import numpy as np
from support.ranks import ranks

import tensorwire as tw

SHM = ["shm"]


def test_first_collectives(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 3)
    assert "[1. 1. 1. 1.] [0.0, 0.25, 0.5]" in output


@ranks(2, paths=SHM, torch=True)
def test_reducing_gradients_and_metrics(comm, snippets):
    import torch

    number, model, matrix = comm.rank + 1, torch.nn.Linear(2, 1), np.eye(2)
    model.weight.grad = torch.full((1, 2), float(number))  # The bias is as if frozen.
    names = {"comm": comm, "model": model, "matrix": matrix, "seconds": number / 2}
    names |= {"loss": torch.tensor(number / 4), "batch": range(10 * number)}
    exec(*snippets, names)
    totals = names["totals"]
    assert (model.weight.grad == 1.5).all() and model.bias.grad is None
    assert (totals["loss"], totals["seen"], names["slowest"]) == (0.75, 30, 1)
    assert totals["confusion"] is matrix and (matrix == 2 * np.eye(2)).all()


@ranks(3, paths=SHM, killed=[1])
def test_a_group_of_the_survivors(comm, snippets):
    comm.side.meet()
    if comm.rank == 1:
        return
    if comm.rank == 0:
        comm.side.kill(1)
    names = {"comm": comm, "tw": tw, "count": 10**comm.rank}
    exec(*snippets, names)
    assert (names["total"], names["survivors"].size) == (101, 2)
