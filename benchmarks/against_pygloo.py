"""Times one pygloo program on pygloo 0.2.1 and on `tensorwire.compat.pygloo`, taking turns.

python benchmarks/against_pygloo.py PYTHON    # a Python 3.10 that has pygloo and NumPy
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "64 MiB": 1 << 26}
TURN_SECONDS = 0.1


def calls(pygloo, context, nbytes):
    """Each call to time, and how many transfers it makes one after the other."""
    given, taken = np.ones(nbytes // 4, np.float32), np.zeros(nbytes // 4, np.float32)
    source, target, count = given.ctypes.data, taken.ctypes.data, given.size
    kind, peer = pygloo.glooFloat32, 1 - context.rank

    def ping():
        pygloo.send(context, source, count, kind, peer)
        pygloo.recv(context, target, count, kind, peer)

    def pong():
        pygloo.recv(context, target, count, kind, peer)
        pygloo.send(context, source, count, kind, peer)

    yield "send and recv, one way", pong if context.rank else ping, 2
    assert (taken == 1).all()
    yield "allreduce", lambda: pygloo.allreduce(context, source, target, count, kind), 1
    assert (taken == 2).all()


def seconds_each(pygloo, context, call):
    def batch(repeats):
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - started) / repeats

    batch(2)
    repeats = np.array([max(1, int(TURN_SECONDS / 5 / batch(3)))], np.int64)
    pygloo.broadcast(context, repeats.ctypes.data, repeats.ctypes.data, 1, pygloo.glooInt64)
    return statistics.median(batch(int(repeats[0])) for _ in range(5))


def be_rank(module, rank, folder):
    pygloo = importlib.import_module(module)
    context, tcp = pygloo.rendezvous.Context(int(rank), 2), pygloo.transport.tcp
    device = tcp.CreateDevice(tcp.attr("localhost"))
    context.connectFullMesh(pygloo.rendezvous.FileStore(folder), device)
    times = {
        f"{name} | {size}": seconds_each(pygloo, context, call) / transfers
        for size, nbytes in SIZES.items()
        for name, call, transfers in calls(pygloo, context, nbytes)
    }
    pygloo.barrier(context)
    print(json.dumps(times))


def run_job(python, module):
    with tempfile.TemporaryDirectory() as folder:
        commands = [[python, __file__, "--rank", module, rank, folder] for rank in "01"]
        with subprocess.Popen(commands[1], stdout=subprocess.DEVNULL):
            return json.loads(subprocess.check_output(commands[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="a Python 3.10 that has pygloo and NumPy")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [
        (run_job(options.python, "pygloo"), run_job(sys.executable, "tensorwire.compat.pygloo"))
        for _ in range(options.rounds)
    ]
    print("| Call | Size | pygloo, µs | tensorwire, µs | Times faster |\n|---|---|--:|--:|--:|")
    for row in sorted(rounds[0][0], key=lambda row: row.startswith("allreduce")):
        theirs, ours = (statistics.median(pair[side][row] for pair in rounds) for side in (0, 1))
        print(f"| {row} | {theirs * 1e6:,.1f} | {ours * 1e6:,.1f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    be_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
