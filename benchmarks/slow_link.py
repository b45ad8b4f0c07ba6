"""How much sooner each codec gets float32 through a channel on a slow link.

    python benchmarks/slow_link.py [--rate 100mbit]

The two ranks run on test hosts, which are network namespaces with a rate limit. Making them needs
root, iproute2 and nftables. Each time covers encoding, the transfer and decoding.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import tensorwire as tw
from tensorwire import codecs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def measure(count):
    x = np.random.default_rng(0).standard_normal(2**18, np.float32)
    rows = []
    with tw.init() as comm:
        for codec in (
            None,
            codecs.Cast(),
            codecs.Quantize(8),
            codecs.Quantize(4),
            codecs.TopK(0.01),
        ):
            comm.barrier()
            start = time.perf_counter()
            with tw.Channel(comm, 1 - comm.rank, codec=codec) as channel:
                if comm.rank == 0:
                    for _ in range(count):
                        channel.send(x)
                else:
                    received = sum(value.nbytes for value in channel)
                    rows.append((repr(codec), received, time.perf_counter() - start))
    return rows


def main():
    from support.hosts import Network

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", default="100mbit", choices=["10mbit", "100mbit", "1gbit"])
    parser.add_argument("--mib", type=int, default=48, help="how many messages of 1 MiB")
    options = parser.parse_args()
    with Network(2) as network:
        for host in network.hosts:
            host.slow(options.rate)
        _, rows = [rank.result() for rank in network.job(measure, network.hosts, options.mib)]
    print(f"{'codec':40}{'seconds':>9}{'MB/s':>9}{'faster by':>11}")
    for name, nbytes, seconds in rows:
        print(f"{name:40}{seconds:9.2f}{nbytes / seconds / 1e6:9.1f}{rows[0][2] / seconds:11.2f}")


if __name__ == "__main__":
    main()
