"""Two ranks exchange tensors, verify them and print their speed.

tensorwire run -n 2 examples/demo.py
"""

import time

import numpy as np

import tensorwire as tw


def exchange_batches(comm: tw.Communicator, peer: int) -> None:
    def batch_of(rank: int) -> np.ndarray:
        return np.random.default_rng(rank).standard_normal((8, 512), dtype=np.float32)

    # The receiver needs no shape, dtype or buffer.
    comm.send({"from": comm.rank, "acts": batch_of(comm.rank)}, peer)
    batch = comm.recv(peer)
    if batch["from"] != peer or not np.array_equal(batch["acts"], batch_of(peer)):
        raise SystemExit(f"rank {comm.rank} received a wrong batch")


def one_way_seconds(comm: tw.Communicator, peer: int, nbytes: int, rounds: int) -> float:
    """Bounce an array between the ranks, and check what came back."""
    original = np.random.default_rng(nbytes).integers(1, 256, nbytes, dtype=np.uint8)
    received = np.zeros_like(original)
    for count in (2, rounds):  # The first pass warms the buffers.
        start = time.perf_counter()
        for _ in range(count):
            if comm.rank == 0:
                comm.send(original, peer)
                comm.recv_into(received, peer)
            else:
                comm.recv_into(received, peer)
                comm.send(received, peer)
        seconds = time.perf_counter() - start
    if not np.array_equal(received, original):
        raise SystemExit(f"rank {comm.rank} received wrong bytes")
    return seconds / rounds / 2


def main() -> None:
    with tw.init() as comm:
        if comm.size != 2:
            raise SystemExit("Start two ranks: tensorwire run -n 2 examples/demo.py")
        peer = 1 - comm.rank
        exchange_batches(comm, peer)
        lines = [f"Ranks 0 and 1 exchanged a batch over {comm.transport(peer)}: verified"]
        for label, nbytes, rounds in [
            ("8 B", 8, 20_000),
            ("64 KiB", 64 << 10, 2_000),
            ("1 MiB", 1 << 20, 200),
            ("64 MiB", 64 << 20, 5),
        ]:
            seconds = one_way_seconds(comm, peer, nbytes, rounds)
            speed = f"{seconds * 1e6:10.2f} us one way {nbytes / seconds / 1e9:8.2f} GB/s"
            lines.append(f"{label:>8} {speed}   verified")
        comm.barrier()  # Both ranks have checked their data.
        if comm.rank == 0:
            print(*lines, sep="\n")


if __name__ == "__main__":
    main()
