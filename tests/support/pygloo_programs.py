"""Seeded random pygloo programs. The real pygloo runs them too, so this needs only Python 3.10.

python pygloo_programs.py FOLDER RANK SIZE SEED    # with the real one; writes FOLDER/RANK.json
"""

import functools
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
OPS = {"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum}
COUNTS = (1, 2, 7, 100, 4097, 70_001)
UNTOUCHED = 99


def connect(pygloo, rank, size, store, milliseconds=None):
    context = pygloo.rendezvous.Context(rank, size)
    if milliseconds is not None:
        context.setTimeout(milliseconds)
    tcp = pygloo.transport.tcp
    context.connectFullMesh(store, tcp.CreateDevice(tcp.attr("localhost")))
    return context


class Step:
    """One call. Every rank draws the same numbers, so each knows what all the others hold.

    Each method makes the call, and returns the output buffer and what that should start with.
    """

    def __init__(self, pygloo, context, random):
        self.pygloo, self.context, self.random = pygloo, context, random
        self.rank, self.size = context.rank, context.size
        self.dtype, self.op = str(random.choice(DTYPES)), str(random.choice(list(OPS)))
        self.count = int(random.choice(COUNTS))
        self.root, self.tag = int(random.integers(self.size)), int(random.integers(3))
        self.kind = getattr(pygloo.glooDataType_t, f"gloo{self.dtype.capitalize()}")
        self.reduceop = getattr(pygloo.ReduceOp, self.op)
        # Small whole numbers, so that no order of operations rounds or overflows.
        self.all = random.integers(1, 4, (self.size, self.count)).astype(self.dtype)
        self.own = self.all[self.rank].copy()
        self.combined = functools.reduce(OPS[self.op], self.all)
        self.out = np.full(self.count * self.size + 3, UNTOUCHED, self.dtype)
        self.buffers = self.own.ctypes.data, self.out.ctypes.data, self.count

    def message(self):
        source, target = map(int, self.random.permutation(self.size)[:2])
        room = self.count + int(self.random.integers(3))  # A shorter message is accepted.
        if self.rank == source:
            self.pygloo.send(self.context, self.buffers[0], self.count, self.kind, target, self.tag)
        if self.rank == target:
            self.pygloo.recv(
                context=self.context,
                recvbuf=self.buffers[1],
                size=room,
                datatype=self.kind,
                peer=source,
                tag=self.tag,
            )
            return self.all[source]
        return []

    def barrier(self):
        self.pygloo.barrier(self.context, tag=self.tag)
        return []

    def allreduce(self):
        algorithm = [self.pygloo.RING, self.pygloo.BCUBE][self.random.integers(2)]
        self.pygloo.allreduce(
            self.context, *self.buffers, self.kind, self.reduceop, algorithm, self.tag
        )
        return self.combined

    def allreduce_in_place(self):
        self.out[: self.count] = self.own
        address = self.buffers[1]
        self.pygloo.allreduce(self.context, address, address, self.count, self.kind, self.reduceop)
        return self.combined

    def reduce(self):
        self.pygloo.reduce(
            self.context, *self.buffers, self.kind, self.reduceop, self.root, self.tag
        )
        return self.combined if self.rank == self.root else []

    def broadcast(self):
        source = self.buffers[0] if self.rank == self.root else -1
        self.pygloo.broadcast(self.context, source, *self.buffers[1:], self.kind, self.root)
        return self.all[self.root]

    def allgather(self):
        self.pygloo.allgather(self.context, *self.buffers, self.kind, tag=self.tag)
        return self.all.ravel()

    def allgatherv(self):
        self.pygloo.allgatherv(self.context, *self.buffers, self.kind)
        return self.all.ravel()

    def gather(self):
        self.pygloo.gather(self.context, *self.buffers, self.kind, root=self.root, tag=self.tag)
        return self.all.ravel() if self.rank == self.root else []

    def scatter(self):
        rows = [row.ctypes.data for row in self.all]
        self.pygloo.scatter(self.context, rows, *self.buffers[1:], self.kind, self.root, self.tag)
        return self.all[self.rank]

    def reduce_scatter(self):
        if self.count < self.size:
            return []
        shares = 1 + self.random.multinomial(self.count - self.size, [1 / self.size] * self.size)
        self.pygloo.reduce_scatter(
            self.context, *self.buffers, shares.tolist(), self.kind, self.reduceop
        )
        return np.split(self.combined, shares.cumsum())[self.rank]


CALLS = [name for name in vars(Step) if not name.startswith("_")]


def run(pygloo, context, seed, steps=150):
    """For each step: what it was, a digest of both buffers, and whether NumPy agrees with them."""
    random = np.random.default_rng(seed)
    record = []
    for _ in range(steps):
        call, step = str(random.choice(CALLS)), Step(pygloo, context, random)
        expected = getattr(step, call)()
        filled, rest = np.split(step.out, [len(expected)])
        right = np.array_equal(filled, expected) and (rest == UNTOUCHED).all()
        right = right and np.array_equal(step.own, step.all[step.rank])
        digest = hashlib.sha256(step.own.tobytes() + step.out.tobytes()).hexdigest()[:16]
        record.append([f"{call} {step.op} {step.dtype}[{step.count}]", digest, bool(right)])
    pygloo.barrier(context)
    return record


if __name__ == "__main__":
    import pygloo as real

    folder, (rank, size, seed) = sys.argv[1], map(int, sys.argv[2:])
    context = connect(real, rank, size, real.rendezvous.FileStore(folder))
    Path(folder, f"{rank}.json").write_text(json.dumps(run(real, context, seed)))
