"""TensorDict, ModelOutput and PackedSequence through codecs, autograd and the parameter server."""

import pytest
from support.forker import Forker
from support.ranks import ranks

import tensorwire as tw
from tensorwire import codecs, params


@pytest.fixture(scope="module")
def libraries_forker():
    with Forker("support.ranks", "tensordict", "transformers.modeling_outputs") as forker:
        yield forker


@pytest.mark.slow
@ranks(2, forker="libraries_forker", paths=["shm"])
def test_they_work_in_every_pattern(comm):
    import torch
    from tensordict import TensorDict
    from torch.nn.utils.rnn import PackedSequence, pack_sequence
    from transformers.modeling_outputs import CausalLMOutputWithPast

    from tensorwire import autograd

    tw.register(
        TensorDict, lambda d: {tuple(d.batch_size): dict(d)}, lambda v: TensorDict(*v.values(), *v)
    )
    tw.register(PackedSequence)
    tw.register(CausalLMOutputWithPast)

    def objects(x):
        nested = TensorDict({"a": x, "inner": TensorDict({"b": 2 * x}, [3])}, [3])
        return [nested, pack_sequence([x, x[:1]]), CausalLMOutputWithPast(logits=3 * x)]

    def total(nested, packed, output):
        assert nested.batch_size == (3,) and [*output] == ["logits"]
        return sum(one.sum() for one in (nested["inner", "b"], packed.data, output.logits))

    for codec in None, codecs.Quantize(error_feedback=True):
        if comm.rank == 0:
            x = torch.ones(3, requires_grad=True)
            autograd.send(comm, objects(x), 1, codec=codec).backward()
            assert x.grad.tolist() == [7, 6, 6]
        else:
            total(*autograd.recv(comm, 0, codec=codec)).backward()
    ones, path = objects(torch.ones(3)), comm.side.folder / "file"
    if comm.rank == 0:
        return params.Server(comm, ones[0]).serve()
    with params.Client(comm, codec=codecs.Cast()) as client:
        assert client.get_many(out=ones[0] * 0)["inner"]["b"].tolist() == [2, 2, 2]
        client.store_many({"all": ones, "sum": ones[0]})
        client.store("sum", ones[0], "accumulate")
        client.save(path)
        client.load(path)
        assert (client.get("sum") == 2 * ones[0]).all()
        out = objects(torch.zeros(3))
        assert total(*client.get("all", out)) == total(*out) == total(*client.get("all")) == 19
