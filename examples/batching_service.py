"""A distilgpt2 service that batches the requests of clients, which start and stop freely.

    python examples/batching_service.py serve
    python examples/batching_service.py ask "The capital of France is"     # any number, any time

A client asks for one token at a time. So it can join a batch, or leave, between any two tokens, and
the server keeps nothing for it. Beyond this host, give both an --address and a TENSORWIRE_SECRET.
"""

import argparse
import contextlib
import time

import numpy as np

import tensorwire as tw

MODEL = "distilbert/distilgpt2"


def next_batch(server, most, patience):
    """The first request to come, and those that follow it within `patience` seconds."""
    batch = [server.recv_from(timeout=None)]
    closes_at = time.monotonic() + patience
    with contextlib.suppress(tw.TimeoutError):
        while len(batch) < most:
            batch.append(server.recv_from(timeout=max(closes_at - time.monotonic(), 0)))
    return [(tokens, status.source) for tokens, status in batch]


def is_prompt(tokens, config):
    return (
        isinstance(tokens, np.ndarray)
        and (tokens.dtype, tokens.ndim) == (np.int64, 1)
        and 0 < len(tokens) <= config.n_positions
        and 0 <= tokens.min() <= tokens.max() < config.vocab_size
    )


def serve(options):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with tw.listen(options.address, max_message_bytes=1 << 16) as server, torch.inference_mode():
        print(f"serving at {server.address}", flush=True)
        while True:
            prompts, clients = [], []
            for tokens, client in next_batch(server, options.batch, options.patience):
                if is_prompt(tokens, model.config):
                    prompts.append(torch.from_numpy(tokens))
                    clients.append(client)
                else:
                    server.disconnect(client, "a request must be a row of token numbers")
            if not prompts:
                continue
            # A position sees only those before it, so padding at the end changes nothing.
            padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
            states = model.transformer(padded).last_hidden_state
            last = states[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]]
            for client, logits in zip(clients, model.lm_head(last), strict=True):
                server.isend(logits.numpy(), client)  # It neither waits nor raises for any client.
            print(f"a batch of {len(clients)}, for the clients {clients}", flush=True)


def ask(options):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokens = tokenizer.encode(options.prompt).ids
    with tw.connect(options.address) as client:
        for _ in range(options.tokens):
            logits = client.sendrecv(np.array(tokens, np.int64), 0, 0)
            tokens.append(int(logits.argmax()))
    print(tokenizer.decode(tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    serving, asking = commands.add_parser("serve"), commands.add_parser("ask")
    serving.add_argument("--batch", type=int, default=16, help="the most requests in a batch")
    serving.add_argument("--patience", type=float, default=0.005, help="seconds to wait for more")
    asking.add_argument("prompt")
    asking.add_argument("--tokens", type=int, default=20)
    for command, run in ((serving, serve), (asking, ask)):
        command.add_argument("--address", default="tcp://127.0.0.1:7000")
        command.set_defaults(run=run)
    options = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        options.run(options)


if __name__ == "__main__":
    main()
