"""The snippets of docs/guides/parameter-server.md."""

import os

from support.children import DEADLINE, free_port
from support.ranks import in_thread, ranks

import tensorwire as tw
from tensorwire import params

SHM = ["shm"]


def test_a_first_parameter_server(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 3)
    assert "[3. 3. 3. 3.]" in output


@ranks(3, paths=SHM, forker="training_forker")
def test_training_on_a_parameter_server(comm, snippets):
    import torch

    torch.manual_seed(0)
    model, loss_of = torch.nn.Linear(4, 1), torch.nn.functional.mse_loss
    x, y = torch.randn(8, 4), torch.full((8, 1), 5.0)
    before = loss_of(model(x), y)
    names = {"comm": comm, "params": params, "torch": torch}
    names |= {"model": model, "loss_of": loss_of, "batches": [(x, y)] * 5}
    exec(*snippets, names)
    assert loss_of(model(x), y) < before
    assert comm.rank or names["optimizer"].state[model.weight]["step"] == 10


@ranks(2, paths=SHM, joins=False)
def test_parameter_clients_that_come_and_go(side, snippets):
    if side.rank == 0:
        side.tell(1, port := free_port())
    else:
        port = side.hear(0)
    server, client = (code.replace(":7000", f":{port}") for code in snippets)
    names = {"params": params, "tw": tw}
    if side.rank == 0:
        serving = in_thread(exec, server, names)
        side.hear(1)
        names["comm"].close()
        return serving.result(DEADLINE)
    for count in 1, 2:
        exec(client, names)
        assert names["visits"] == count
    side.tell(0)


@ranks(2, paths=SHM)
def test_a_checkpoint_of_the_parameter_server(comm, snippets):
    if comm.rank == 0:
        return params.Server(comm, {"lr": 0.1}).serve()
    os.chdir(comm.side.folder)
    with params.Client(comm) as client:
        exec(*snippets, {"client": client})
        assert client.get("lr") == 0.1 and os.path.isfile("run.safetensors")
