"""Fine-tune distilgpt2 split over two ranks, exactly and then with 8-bit activations.

    pip install torch transformers
    tensorwire run -n 2 examples/split_gpt2.py [--text FILE]

Rank 0 has the token embedding and the output layer, which share their weights. Rank 1 has the
transformer blocks. So activations go there and back, and gradients come back and go there.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import tensorwire as tw
from tensorwire import autograd, codecs

MODEL = "distilbert/distilgpt2"
MICRO_BATCHES = 2


def load_model():
    return transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()  # No dropout, to compare.


def load_batches(options):
    """Token ids, by step, micro-batch, sequence and position."""
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    shape = options.steps, MICRO_BATCHES, options.sequences, options.length
    count = torch.Size(shape).numel()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text[: 100 * count], truncation=True, max_length=count)["input_ids"]
    if len(ids) < count:
        raise SystemExit(f"the text has {len(ids)} tokens, but these options need {count}")
    return torch.tensor(ids).reshape(shape)


def train(title, model, batches, run_step):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for number, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        losses.append(run_step(batch))
        optimizer.step()
        print(f"{title}, step {number} of {len(batches)}: loss {losses[-1]:.5f}")
    return losses


def in_one_process(batches):
    model = load_model()

    def run_step(batch):
        loss = sum(model(ids, labels=ids).loss for ids in batch) / len(batch)
        loss.backward()
        return loss.item()

    return train("one process", model, batches, run_step)


def outer_half(comm, title, batches, codec):
    model = load_model()
    embed, head = model.transformer.wte, model.lm_head
    del model

    def run_step(batch):
        sent = [autograd.send(comm, embed(ids), 1, codec=codec) for ids in batch]
        total = 0.0
        for ids in batch:
            logits = head(autograd.recv(comm, 1, codec=codec))[:, :-1].flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()) / len(batch)
            loss.backward()
            total += loss.item()
        sum(sent).backward()
        return total

    return train(title, head, batches, run_step)


def inner_half(comm, steps, codec):
    blocks = load_model().transformer
    del blocks.wte
    optimizer = torch.optim.SGD(blocks.parameters(), lr=1e-3)
    for _ in range(steps):
        sent = []
        for _ in range(MICRO_BATCHES):
            hidden = blocks(inputs_embeds=autograd.recv(comm, 0, codec=codec)).last_hidden_state
            sent.append(autograd.send(comm, hidden, 0, codec=codec))
        optimizer.zero_grad()
        for stand_in in sent:
            stand_in.backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="by default, Python's own language reference")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--sequences", type=int, default=2, help="in each micro-batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # A few of GPT-2's features are far larger than the rest, and small buckets contain the harm.
    codec = codecs.Quantize(bits=8, bucket=64)
    with tw.init() as comm:
        if comm.size != 2:
            raise SystemExit("run this with: tensorwire run -n 2")
        if comm.rank == 1:
            inner_half(comm, options.steps, None)
            inner_half(comm, options.steps, codec)
            comm.send((codec.bytes_in, codec.bytes_out), 0)
            return
        batches = load_batches(options)
        exact = outer_half(comm, "two ranks", batches, None)
        rough = outer_half(comm, "8 bits", batches, codec)
        their_in, their_out = comm.recv(1)
    torch.testing.assert_close(exact, in_one_process(batches), rtol=0, atol=1e-4)
    print("The losses on two ranks equal those in one process.")
    before, after = codec.bytes_in + their_in, codec.bytes_out + their_out
    print(
        f"8 bits sent {after:,} bytes instead of {before:,}, saving {1 - after / before:.0%}. "
        f"The last loss was {rough[-1]:.4f} instead of {exact[-1]:.4f}."
    )


if __name__ == "__main__":
    main()
