"""The weights of distilbert/distilgpt2, from the copy that `make test` downloads."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load_file
from support.children import DEADLINE, clean_environment
from support.ranks import PATHS, marked, ranks

EXAMPLE = Path(__file__).parents[3] / "examples" / "send_weights.py"
FILE = try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FILE, reason="needs `hf download distilbert/distilgpt2`"),
]


@pytest.fixture(scope="module")
def digest():
    return runpy.run_path(str(EXAMPLE))["digest"](load_file(FILE))


@pytest.mark.parametrize("path", marked(PATHS))
def test_the_example_delivers_what_is_in_the_file(path, digest):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tensorwire", "run", "-n", "2", EXAMPLE],
        env=clean_environment(HF_HUB_OFFLINE=1, **PATHS[path]),
        text=True,
        timeout=DEADLINE,
    )
    way = "shm" if path.startswith("shm") else "tcp"
    assert f"82 tensors, 352.8 MB, arrived over {way}" in printed and digest in printed


@ranks(2, torch=True, paths=["shm"], env={"HF_HUB_OFFLINE": "1"})
def test_a_state_dict_with_tied_weights_fills_a_live_model(comm):
    import torch
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(Path(FILE).parent).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    words = torch.arange(8)[None]
    with torch.no_grad():
        if comm.rank == 0:
            comm.send(model.state_dict(), 1)
            return comm.send(model(words).logits, 1)
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        comm.recv_into(model.state_dict(), 0)
        assert torch.allclose(model(words).logits, comm.recv(0), atol=1e-3)
