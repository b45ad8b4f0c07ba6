"""Gets and stores of `tensorwire.params`, against a plain `dist.send` command loop on gloo.

    python benchmarks/parameter_server.py

One server and one client, on this host, with float32 tensors. The two take turns, and each time is
the median over the rounds. The gloo loop is as lean as it can be: one header with numbered keys,
buffers that exist already, no checks, and no answer to a store.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import tensorwire as tw
from tensorwire import params

GET, STORE, STOP = range(3)
SIZES = [64, 4 << 10, 1 << 20, 16 << 20, 64 << 20]


def serve_on_gloo(values):
    header = torch.zeros(2, dtype=torch.int64)
    while True:
        dist.recv(header, 1)
        command, key = header.tolist()
        if command == STOP:
            return
        if command == GET:
            dist.send(values[key], 1)
        else:
            dist.recv(values[key], 1)


def seconds_for_each(call, count):
    call()
    call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def time_gloo(tensor, count):
    headers = torch.tensor([[GET, 0], [STORE, 0], [STOP, 0]]).unbind()

    def get():
        dist.send(headers[GET], 0)
        dist.recv(tensor, 0)

    def store():
        dist.send(headers[STORE], 0)
        dist.send(tensor, 0)

    times = seconds_for_each(get, count), seconds_for_each(store, count)
    dist.send(headers[STOP], 0)
    return times


def time_ours(comm, tensor, count):
    with params.Client(comm) as client:
        return (
            seconds_for_each(lambda: client.get("weights", tensor), count),
            seconds_for_each(lambda: client.store("weights", tensor), count),
        )


def measure(comm, folder, sizes, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=comm.rank)
    rows = []
    for nbytes in sizes:
        tensor, count = torch.ones(nbytes // 4), max(3, min(1000, (64 << 20) // nbytes))
        gloo, ours = [], []
        for _ in range(rounds):
            if comm.rank == 0:
                serve_on_gloo([tensor])
                params.Server(comm, {"weights": tensor}).serve()
            else:
                gloo.append(time_gloo(tensor, count))
                ours.append(time_ours(comm, tensor, count))
        for number, call in enumerate(["get", "store"] if comm.rank else []):
            medians = [statistics.median(one[number] for one in times) for times in (gloo, ours)]
            rows.append((call, nbytes, *medians))
    dist.destroy_process_group()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bytes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        rows = tw.spawn(measure, 2, [folder, options.bytes, options.rounds])[1]
    print(f"{'call':6}{'bytes':>12}{'gloo µs':>12}{'tensorwire µs':>15}{'faster by':>11}")
    for call, nbytes, gloo, ours in rows:
        print(f"{call:6}{nbytes:12,}{gloo * 1e6:12.1f}{ours * 1e6:15.1f}{gloo / ours:11.1f}")


if __name__ == "__main__":
    main()
