"""A three-layer network as a pipeline of three ranks, joined by channels.

    tensorwire run -n 3 examples/streaming_inference.py

No stage is told how many batches there are, or that the last one is short.
"""

import argparse
import itertools

import numpy as np

import tensorwire as tw

WIDTHS = [256, 1024, 1024, 10]


def make_layers():
    random = np.random.default_rng(0)
    shapes = itertools.pairwise(WIDTHS)
    return [random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]


def read_batches(rows, batch):
    random = np.random.default_rng(1)
    for start in range(0, rows, batch):
        yield random.standard_normal((min(batch, rows - start), WIDTHS[0]), np.float32)


def forward(x, *layers):
    for weights in layers:
        x = np.tanh(x @ weights)
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    layers = make_layers()
    with tw.init() as comm:
        if comm.size != 3:
            raise SystemExit("run this with: tensorwire run -n 3")
        if comm.rank == 0:
            with tw.Channel(comm, 1) as out:
                for batch in read_batches(options.rows, options.batch):
                    out.send(forward(batch, layers[0]))
            return
        if comm.rank == 1:
            with tw.Channel(comm, 0) as batches, tw.Channel(comm, 2) as out:
                for batch in batches:
                    out.send(forward(batch, layers[1]))
            return
        results = []
        with tw.Channel(comm, 1) as batches:
            for batch in batches:
                results.append(forward(batch, layers[2]))
                if len(results) % 20 == 0:
                    print(f"{len(results)} batches so far")
    for result, batch in zip(results, read_batches(options.rows, options.batch), strict=True):
        np.testing.assert_allclose(result, forward(batch, *layers), atol=1e-5)
    last = len(results[-1]) if results else 0
    print(f"{len(results)} batches, the last of {last} rows, equal to one process's results")


if __name__ == "__main__":
    main()
