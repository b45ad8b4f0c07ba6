"""Whether costs grow in proportion to the work: python -m benchmarks.growth

Each case runs at a size n and at 4n, and its figure is the CPU time of both ranks. A ratio near 4
is linear and one near 16 is quadratic. Behind a backlog the calls stay the same while the backlog
grows, so there it should be near 1.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import psutil

import tensorwire as tw

CALLS_BEHIND_A_BACKLOG = 1000
QUIET_TAG = 1


class Stopwatch:
    seconds = 0.0

    @contextlib.contextmanager
    def running(self, comm: tw.Communicator) -> Iterator[None]:
        """The barrier at the end makes each rank's time include what the other caused it."""
        began = time.process_time()
        yield
        comm.barrier()
        self.seconds = time.process_time() - began


@contextlib.contextmanager
def backlog(comm: tw.Communicator, n: int) -> Iterator[None]:
    """Rank 1 has n messages waiting, and afterwards receives them."""
    sends = [comm.isend(number, 1) for number in range(n)] if comm.rank == 0 else []
    comm.barrier()
    yield
    if comm.rank == 1:
        assert all(comm.recv(0) == number for number in range(n))
    tw.wait_all(sends)


def timeouts(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    with backlog(comm, n), watch.running(comm):
        for _ in range(CALLS_BEHIND_A_BACKLOG):
            with contextlib.suppress(tw.TimeoutError):
                comm.recv(1 - comm.rank, QUIET_TAG, timeout=0)
                raise AssertionError("nothing was sent on this tag")


def group_closes(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    with backlog(comm, n), watch.running(comm):
        for _ in range(CALLS_BEHIND_A_BACKLOG):
            comm.group([0, 1]).close()


def withdrawals(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    """Rank 1 is stopped meanwhile, so it matches every offer before it reads of any withdrawal."""
    array = np.zeros(1 << 20, np.uint8)
    receives = [comm.irecv_into(array, 0) for _ in range(n)] if comm.rank == 1 else []
    receiver = psutil.Process(comm.broadcast(os.getpid(), root=1))
    with watch.running(comm):
        if comm.rank == 0:
            time.sleep(0.1)  # For rank 1 to start its watch.
            receiver.send_signal(signal.SIGSTOP)
            try:
                while receiver.status() != psutil.STATUS_STOPPED:
                    time.sleep(0.01)
                offers = [comm.isend(array, 1) for _ in range(n)]
                assert sum(offer.cancel() for offer in offers) == n
            finally:
                receiver.send_signal(signal.SIGCONT)
    assert all(receive.status is None for receive in receives)


def cancelled_awaits(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    """Each has its message already, and gives it back to wait ahead of as many newer ones."""

    async def cancel_all() -> None:
        tasks = [asyncio.create_task(comm.irecv(1 - comm.rank)) for _ in range(n)]
        await asyncio.sleep(0)
        comm.barrier()
        tw.wait_all([comm.isend(number, 1 - comm.rank) for number in range(2 * n)])
        comm.barrier()
        random.Random(0).shuffle(tasks)
        with watch.running(comm):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    asyncio.run(cancel_all())
    assert all(comm.recv() == number for number in range(2 * n))


def waiting_collectives(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    groups = [comm.group([0, 1]) for _ in range(n)]
    comm.barrier()
    with watch.running(comm):
        if comm.rank == 1:
            comm.recv(0)
        barriers = [group.ibarrier() for group in groups]
        if comm.rank == 0:
            comm.send("all are waiting", 1)
        tw.wait_all(barriers)


def channel_closes(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    channels = [tw.Channel(comm, 1 - comm.rank, tag) for tag in range(n)]
    for tag, channel in enumerate(channels):
        if comm.rank == 0:
            channel.send(tag)
        else:
            assert channel.recv() == tag
    comm.barrier()
    with watch.running(comm):
        for channel in channels:
            channel.close()


def gifts(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    """The giver keeps them all, and a large one, so each must be remembered as given away."""
    arrays = [np.zeros(64 << 20, np.uint8), *np.arange(8.0 * n).reshape(n, 8)]

    def hand_over(array: np.ndarray) -> None:
        if comm.rank == 0:
            comm.send(array, 1, copy=False)
        else:
            assert comm.recv(0)[0] == array[0]

    hand_over(arrays[0])
    with watch.running(comm):
        for array in arrays[1:]:
            hand_over(array)


@dataclass(frozen=True)
class Case:
    run: Callable[[tw.Communicator, int, Stopwatch], None]
    n: int
    title: str
    transports: tuple[str, ...] = ("auto", "tcp")


CASES = {
    "timeouts": Case(timeouts, 1_000_000, "1,000 timeouts behind n waiting messages"),
    "groups": Case(group_closes, 1_000_000, "1,000 groups closed behind n waiting messages"),
    "withdrawals": Case(withdrawals, 4000, "Withdrawing n matched offers", ("tcp",)),
    "awaits": Case(cancelled_awaits, 40_000, "Cancelling n awaits that have their messages"),
    "collectives": Case(waiting_collectives, 10_000, "A barrier waiting in each of n groups"),
    "channels": Case(channel_closes, 10_000, "Closing n open channels"),
    "gifts": Case(gifts, 40_000, "Giving n arrays away"),
}


def be_rank(comm: tw.Communicator, name: str, n: int) -> float:
    watch = Stopwatch()
    CASES[name].run(comm, n, watch)
    return watch.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"of {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every n")
    options = parser.parse_args()
    if unknown := {*options.cases} - {*CASES}:
        parser.error(f"there is no case {unknown.pop()!r}")
    print("| Case | Transport | n | CPU seconds at n | At 4n | Ratio |\n" + "|---" * 6 + "|")
    for name in options.cases or CASES:
        case = CASES[name]
        n = max(1, round(case.n * options.scale))
        for transport in case.transports:
            env = {"TENSORWIRE_TRANSPORT": transport}
            small, large = (
                sum(tw.spawn(be_rank, 2, (name, size), env=env, timeout=600)) for size in (n, 4 * n)
            )
            path = "TCP" if transport == "tcp" else "shared memory"
            figures = f"{n:,} | {small:.3f} | {large:.3f} | {large / small:.1f}"
            print(f"| {case.title} | {path} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
