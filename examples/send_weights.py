"""Send a model's weights from one rank to another as one message, and check every bit.

    pip install huggingface_hub safetensors
    tensorwire run -n 2 examples/send_weights.py [FILE.safetensors]

Without a file it uses distilbert/distilgpt2, which it downloads the first time (353 MB).
"""

import argparse
import hashlib
import time

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import tensorwire as tw

Weights = dict[str, np.ndarray]


def digest(weights: Weights) -> str:
    sha256 = hashlib.sha256()
    for name, array in sorted(weights.items()):
        sha256.update(f"{name} {array.dtype} {array.shape}".encode())
        sha256.update(array.tobytes())
    return sha256.hexdigest()


def send(comm: tw.Communicator, file: str | None) -> None:
    weights = load_file(file or hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    comm.send(digest(weights), 1)
    comm.send(weights, 1)


def receive(comm: tw.Communicator) -> None:
    expected = comm.recv(0, timeout=None)  # The download may take long.
    start = time.perf_counter()
    weights, status = comm.recv_from(0)  # It needs no names, shapes or buffers.
    seconds = time.perf_counter() - start
    if (actual := digest(weights)) != expected:
        raise SystemExit(f"The weights changed on the way: SHA-256 {actual}, not {expected}")
    print(
        f"{len(weights)} tensors, {status.nbytes / 1e6:.1f} MB, arrived over {comm.transport(0)} "
        f"in {seconds * 1e3:.0f} ms, bit for bit: SHA-256 {actual}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Send a model's weights as one message.")
    parser.add_argument("file", nargs="?", help="a safetensors file; by default distilgpt2's")
    file = parser.parse_args().file
    with tw.init() as comm:
        if comm.size != 2:
            raise SystemExit("Start two ranks: tensorwire run -n 2 examples/send_weights.py")
        if comm.rank == 0:
            send(comm, file)
        else:
            receive(comm)


if __name__ == "__main__":
    main()
