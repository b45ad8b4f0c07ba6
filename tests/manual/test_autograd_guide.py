"""The snippets of docs/guides/autograd.md."""

import copy
import os

from support.ranks import ranks

training = {"paths": ["shm"], "forker": "training_forker"}


@ranks(2, joins=False, **training)
def test_a_model_split_in_two(side, snippets):
    import torch

    os.environ.update(
        RANK=str(side.rank), WORLD_SIZE="2", TENSORWIRE_STORE=f"file://{side.folder}/store"
    )
    exec(*snippets, names := {})
    halves = torch.nn.Sequential(names["first_half"], names["second_half"])
    whole = copy.deepcopy(halves)
    whole.zero_grad()
    for x, y in zip(names["inputs"], names["targets"], strict=True):
        torch.nn.functional.mse_loss(whole(x), y).backward()
    torch.testing.assert_close(halves[side.rank].weight.grad, whole[side.rank].weight.grad)


@ranks(2, **training)
def test_compressing_activations_and_gradients(comm, snippets):
    import torch

    from tensorwire import autograd

    exact = torch.linspace(0, 1, 500, requires_grad=True)
    exec(*snippets, names := {"comm": comm, "autograd": autograd, "hidden": exact})
    if comm.rank == 1:
        assert len(names["hidden"].unique()) == 256
        assert (names["hidden"] - exact).abs().max() < 1 / 500
    else:
        assert torch.equal(exact.grad, exact.grad.bfloat16().float())
        assert (exact.grad - 2 * exact).abs().max() < 0.02
