"""Whether a large message would arrive sooner if it were spread over several TCP connections.

    tensorwire run -n 2 benchmarks/striping.py [MiB]

Each stripe has a communicator and a thread of its own, which is the best case for striping.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import tensorwire as tw

STRIPES = (1, 2, 4)
ROUNDS = 25


def move(comm: tw.Communicator, stripe: np.ndarray) -> None:
    if comm.rank == 0:
        comm.send(stripe, 1)
    else:
        comm.recv_into(stripe, 0)


def main() -> None:
    nbytes = int(sys.argv[1] if len(sys.argv) > 1 else 64) << 20
    seconds: dict[int, list[float]] = {count: [] for count in STRIPES}
    with ExitStack() as stack:
        comms = [
            stack.enter_context(tw.init(name=f"stripe {index}", transport="tcp"))
            for index in range(max(STRIPES))
        ]
        threads = stack.enter_context(ThreadPoolExecutor(max(STRIPES)))
        first, data = comms[0], np.empty(nbytes, np.uint8)
        for mark, count in enumerate(STRIPES * ROUNDS, 1):
            data[:] = mark if first.rank == 0 else 0
            first.barrier()
            start = time.perf_counter()
            list(threads.map(move, comms, np.array_split(data, count)))
            first.barrier()
            seconds[count].append(time.perf_counter() - start)
            if not (data == mark).all():
                raise SystemExit("wrong data arrived")
    if first.rank == 0:
        for count, times in seconds.items():
            ratio = statistics.median(np.divide(times, seconds[1]))
            print(f"{count} connections: {statistics.median(times) * 1e3:.1f} ms, {ratio:.2f} of 1")


if __name__ == "__main__":
    main()
