"""The types of other libraries, registered as docs/guides/values.md says."""

from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from support.ranks import counter, ranks

import tensorwire as tw

CONFIG = try_to_load_from_cache("distilbert/distilgpt2", "config.json")

real = {"torch": True, "paths": ["shm"], "env": {"HF_HUB_OFFLINE": "1"}}


def as_the_manual_says(snippets, *classes):
    """Runs its lines, and returns these classes of those that they import."""
    exec(*snippets, names := {"tw": tw})
    return [names[name] for name in classes]


@ranks(2, **real)
def test_tensordict(comm, snippets):
    import torch

    [TensorDict] = as_the_manual_says(snippets, "TensorDict")

    def batch(number):
        pixels = tw.empty((4, 3, 2**16), torch.float32).fill_(number)
        inner = TensorDict({"reward": torch.full((4, 3), number)}, [4, 3])
        return TensorDict({"pixels": pixels, "next": inner}, [4], names=["time"])

    assert (comm.all_reduce(batch(comm.rank + 1)) == batch(3)).all()
    if comm.rank == 0:
        comm.send(batch(1), 1, copy=False)
        return comm.send(batch(2), 1)
    got = comm.recv(0)
    assert counter(comm, "handed_off", 0) == 1 and (got == batch(1)).all()
    assert (type(got), got.names, got["next"].batch_size) == (TensorDict, ["time"], (4, 3))
    value = comm.recv_into(got, 0).value
    assert (got == batch(2)).all() and value["pixels"] is got["pixels"]


@ranks(2, **real)
def test_packed_sequence(comm, snippets):
    import torch

    as_the_manual_says(snippets)
    torch.manual_seed(0)
    network, sequences = torch.nn.GRU(2, 3), [torch.randn(n, 2) for n in (2, 5, 3)]
    for packed in (
        torch.nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False),
        torch.nn.utils.rnn.pack_sequence(sequences[1:]),
    ):
        got = comm.sendrecv(packed, 1 - comm.rank, 1 - comm.rank)
        assert type(got) is type(packed) and torch.equal(network(got)[1], network(packed)[1])


@pytest.mark.slow
@pytest.mark.skipif(not CONFIG, reason="needs `hf download distilbert/distilgpt2`")
@ranks(2, **real)
def test_an_encoding_goes_to_a_model_and_its_output_comes_back(comm, snippets):
    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    encoding, output = as_the_manual_says(
        snippets, "BatchEncoding", "CausalLMOutputWithCrossAttentions"
    )
    folder = Path(CONFIG).parent
    if comm.rank == 1:
        got = comm.recv(0)
        assert type(got) is encoding
        with torch.no_grad():
            model = GPT2LMHeadModel.from_pretrained(folder)
            return comm.send(model(**got.to("cpu"), use_cache=False, output_hidden_states=True), 0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    got = comm.sendrecv(tokenizer(["one, two, three,"], return_tensors="pt"), 1, 1)
    assert type(got) is output and [*got] == ["logits", "hidden_states"] and got.loss is None
    assert got[0] is got["logits"] is got.logits and len(got.hidden_states) == 7
    assert tokenizer.decode(got.logits[0, -1].argmax()) == " four"
