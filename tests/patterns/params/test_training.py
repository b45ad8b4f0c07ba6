"""The server's optimizer, against the same optimizer in one process."""

import pytest
import torch
from support.ranks import BRIEF, in_thread, ranks
from support.services import clients

import tensorwire as tw
from tensorwire import codecs, params


def trainee(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.1}]
    return {"values": model.state_dict(), "optimizer": torch.optim.Adam(groups, 0.01), **options}


def gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {key: value.shape for key, value in trainee()["values"].items()}
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


class Alone:
    def __init__(self):
        self.values, self.optimizer = trainee().values()

    def step(self, *seeds):
        parameters = [one for group in self.optimizer.param_groups for one in group["params"]]
        for key, parameter in zip(self.values, parameters, strict=True):
            parameter.grad = sum(gradients(seed)[key] for seed in seeds) / len(seeds)
        self.optimizer.step()

    def check(self, client):
        torch.testing.assert_close(client.get_many(), dict(self.values), atol=0, rtol=0)


@clients(1, servers=2, make=trainee, forker="training_forker")
def test_each_push_is_a_step_and_the_rate_can_change(comm, client):
    alone = Alone()
    for step in range(1, 5):
        if step == 3:
            groups = client.configure(lr=0.5, betas=(0.5, 0.9), group=1)
            assert [group["lr"] for group in groups] == [0.01, 0.5] and groups == client.configure()
            alone.optimizer.param_groups[1].update(lr=0.5, betas=(0.5, 0.9))
        pushed = {key: x.numpy() if step == 2 else x for key, x in gradients(step).items()}
        assert client.push(pushed) == step
        alone.step(step)
        alone.check(client)


@clients(1, servers=2, make=lambda: trainee(sync=True), forker="training_forker")
def test_a_bad_push_or_option_changes_nothing(comm, client):
    client.store("extra", torch.zeros(1))
    for kind, text, bad in [
        (KeyError, "no key", {"nope": torch.ones(1)}),
        (ValueError, "not a parameter", {"extra": torch.ones(1)}),
        (ValueError, r"float32\[4\] on the server", {"3.bias": torch.ones(1)}),
        (ValueError, "NaN", {"3.bias": torch.full([4], torch.nan)}),
    ]:
        with pytest.raises(kind, match=text):
            client.push(gradients(0) | bad)
    for options in ({"lr": "1"}, {"lr": -1}, {"rate": 1}, {"amsgrad": 1}, {"betas": (1.0, 0.9)}):
        with pytest.raises(ValueError):
            client.configure(**options)
    with pytest.raises(IndexError):
        client.configure(lr=1, group=2)
    for call in (lambda: client.store("0.bias", torch.ones(5)), lambda: client.delete("0.bias")):
        with pytest.raises(ValueError, match="bias"):
            call()
    client.delete("extra")
    alone = Alone()
    assert client.push(gradients(1)) == 1
    alone.step(1)
    alone.check(client)


@clients(
    3,
    servers=2,
    make=lambda: trainee(sync=True),
    forker="training_forker",
    killed=[4],
    paths=["shm", "tcp"],
)
def test_synchronous_steps_wait_for_the_stalled_but_not_the_dead_or_the_joined(comm, client):
    alone = Alone()
    assert client.push(gradients(comm.rank)) == 1
    alone.step(2, 3, 4)
    if comm.rank == 4:
        return comm.side.tell(2)
    if comm.rank == 2:
        comm.side.hear(4)
        with pytest.raises(tw.TimeoutError, match="synchronous step, waiting for ranks 3, 4"):
            client.push(gradients(99), timeout=BRIEF)
        alone.check(client)
        comm.side.tell(3)
        pushing = in_thread(client.push, gradients(12))
        comm.side.kill(4)
        assert pushing.result() == 2
        assert client.push(gradients(22)) == 3
        alone.step(12, 13)
        alone.step(22)
        alone.check(client)
    else:
        comm.side.hear(2)
        assert client.push(gradients(13)) == 2
    client.join()


@ranks(2, forker="training_forker", paths=["shm"])
def test_the_servers_own_model_is_trained_by_compressed_pushes_and_by_stores(comm):
    if comm.rank == 0:
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        server = params.Server(comm, dict(model.named_parameters()), optimizer=optimizer)
        server.serve()
        assert (model.weight.tolist(), model.bias.tolist(), server.steps) == ([[-3, -4]], [8], 2)
    else:
        with params.Client(comm, codec=codecs.TopK(k=1)) as client:
            client.store_many({"weight": torch.zeros(1, 2), "bias": torch.ones(1)})
            assert client.swap("bias", torch.full([1], 7.0)).tolist() == [1]
            client.add("bias", torch.ones(1))
            for _ in range(2):
                client.push({"weight": torch.tensor([[3.0, 2.0]]), "bias": None})


@clients(1, servers=2, forker="training_forker")
def test_a_state_dict_of_mixed_dtypes(comm, client):
    def model():
        layers = torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(3), torch.nn.Embedding(4, 3)
        return torch.nn.Sequential(*layers)

    source, whole, by_key = model(), model(), model()
    source[1](torch.randn(5, 3))
    client.store("model", source.state_dict())
    client.get("model", whole.state_dict())
    client.store_many(source.state_dict())
    client.get_many(out=by_key.state_dict())
    for copy in (whole, by_key):
        torch.testing.assert_close(copy.state_dict(), source.state_dict(), atol=0, rtol=0)
    doubled = {key: 2 * value for key, value in source.state_dict().items()}
    torch.testing.assert_close(client.add("model", source.state_dict()), doubled)
    rows = torch.tensor([2, 0])
    assert torch.equal(client.pull_rows("0.weight", rows), source[0].weight[rows])
    assert torch.equal(client.get("0.weight", shared=True), source[0].weight)


@ranks(2, forker="training_forker", paths=["shm"])
def test_an_optimizer_that_fails_ends_the_server_before_anyone_sees_half_a_step(comm):
    class Faulty(torch.optim.SGD):
        def step(self):
            raise ArithmeticError

    weight = torch.nn.Parameter(torch.ones(2))
    if comm.rank == 1:
        with pytest.raises(tw.PeerLostError):
            params.Client(comm).push({"weight": weight})
        return
    for values, text in [({}, "not among the values"), ({"a": weight, "b": weight}, "tied")]:
        with pytest.raises(ValueError, match=text):
            params.Server(comm, values, optimizer=torch.optim.SGD([weight]))
    server = params.Server(comm, {"weight": weight}, optimizer=Faulty([weight]))
    with pytest.raises(ArithmeticError):
        server.serve()
    with pytest.raises(tw.Error, match="middle of an update"):
        server.save(comm.side.folder / "file")


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
@ranks(3, forker="training_forker", paths=["shm"])
def test_training_resumes_exactly_with_another_number_of_servers(comm, before, after):
    path, alone = comm.side.folder / "checkpoint.safetensors", Alone()
    for count, steps in [(before, (1, 2, 3)), (after, (4, 5))]:
        if comm.rank < count:
            params.Server(
                comm, servers=range(count), clients=[2], name=f"{count}", **trainee()
            ).serve()
        elif comm.rank == 2:
            with params.Client(comm, range(count), name=f"{count}") as client:
                if path.exists():
                    client.push(gradients(99))
                    client.store("stray", 1)
                    client.load(path)
                else:
                    client.configure(lr=0.3, group=0)
                    alone.optimizer.param_groups[0]["lr"] = 0.3
                for step in steps:
                    assert client.push(gradients(step)) == step
                    alone.step(step)
                alone.check(client)
                client.save(path)


@ranks(1, forker="training_forker", paths=["shm"])
def test_a_file_for_another_model_or_optimizer_is_refused_whole(comm):
    path = comm.side.folder / "checkpoint.safetensors"

    def server(size=2, kind=torch.optim.Adam, key="w", fill=0.0):
        weight = torch.nn.Parameter(torch.full([size], fill))
        return params.Server(comm, {key: weight, "n": fill}, optimizer=kind and kind([weight]))

    server(fill=1.0).save(path)
    for options in ({"size": 3}, {"kind": torch.optim.SGD}, {"key": "v"}, {"kind": None}):
        other = server(**options)
        with pytest.raises(ValueError):
            other.load(path)
        assert other.values["n"] == 0
    other = server(kind=torch.optim.SGD)
    other.load(path, optimizer=False)
    assert other.values["w"].tolist() == [1, 1]


def serving(comm, weight, optimizer):
    server = params.Server(comm, {"w": weight}, clients=[0], optimizer=optimizer)
    return server.client(), in_thread(server.serve)


@ranks(1, forker="training_forker", paths=["shm"])
def test_an_option_that_would_break_the_next_step_is_refused(comm):
    for kind, options in [
        (torch.optim.RMSprop, {"momentum": 0.9}),
        (torch.optim.SGD, {"lr": 1e39}),
        (torch.optim.Muon, {"ns_steps": 2.5}),
    ]:
        weight = torch.nn.Parameter(torch.ones(2, 2))
        client, served = serving(comm, weight, kind([weight]))
        with client:
            client.configure(momentum=0.5)
            before = client.configure(momentum=0)
            client.push({"w": torch.ones(2, 2)})
            with pytest.raises(ValueError, match="could not step"):
                client.configure(**options)
            assert client.configure() == before and client.push({"w": torch.ones(2, 2)}) == 2
        served.result()


@pytest.mark.parametrize(("kind", "options"), [("Adam", {"fused": True}), ("NAdam", {})])
@ranks(1, forker="training_forker", paths=["shm"])
def test_a_channels_last_float64_weight_trains_and_resumes_exactly(comm, kind, options):
    torch.manual_seed(0)
    start = torch.randn(2, 3, 4, 4).double().to(memory_format=torch.channels_last)
    weight, expected = (torch.nn.Parameter(start.clone()) for _ in range(2))
    ours, alone = (getattr(torch.optim, kind)([one], **options) for one in (weight, expected))
    client, served = serving(comm, weight, ours)
    with client:
        for _ in range(4):
            gradient = torch.randn(start.shape).double()
            alone.zero_grad()
            expected.backward(gradient)
            alone.step()
            client.push({"w": gradient})
            assert torch.equal(client.get("w"), expected)
            client.save(comm.side.folder / "checkpoint.safetensors")
            client.load(comm.side.folder / "checkpoint.safetensors")
    served.result()


@ranks(1, forker="training_forker", paths=["shm"])
def test_a_parameter_that_is_rebound_before_serving_is_served_as_it_then_is(comm):
    weight = torch.nn.Parameter(torch.zeros(1))
    server = params.Server(comm, {"w": weight}, clients=[0], optimizer=torch.optim.SGD([weight], 1))
    weight.data = torch.full([1], 5.0, dtype=torch.float64)
    served = in_thread(server.serve)
    with server.client() as client:
        assert client.get("w") == 5
        client.push({"w": torch.ones(1, dtype=torch.float64)})
    served.result()
    assert weight == 4
