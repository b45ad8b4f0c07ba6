"""Work whose cost should grow in proportion to n, or not at all behind a backlog of n."""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator

import numpy as np
import psutil

import tensorwire as tw
from benchmarks.suite.trial import Trial, require

CALLS_BEHIND_A_BACKLOG = 1000
REQUESTS_PER_OTHER = 25
QUIET_TAG = 1
MARKER_TAG = 2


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
    # A barrier goes through shared memory of its own, and so would pass those still on their way.
    comm.sendrecv(None, 1 - comm.rank, 1 - comm.rank, MARKER_TAG)
    comm.barrier()
    yield
    if comm.rank == 1:
        require(all(comm.recv(0) == number for number in range(n)))
    tw.wait_all(sends)


def timeouts(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    with backlog(comm, n), watch.running(comm):
        for _ in range(CALLS_BEHIND_A_BACKLOG):
            with contextlib.suppress(tw.TimeoutError):
                comm.recv(1 - comm.rank, QUIET_TAG, timeout=0)
                raise AssertionError("nothing was sent on this tag")


def groups(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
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
                require(sum(offer.cancel() for offer in offers) == n)
            finally:
                receiver.send_signal(signal.SIGCONT)
    require(all(receive.status is None for receive in receives))


def awaits(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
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
    require(all(comm.recv() == number for number in range(2 * n)))


def waits(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    """Each message that ends one of rank 0's other receives comes alone, after a pause."""
    if comm.rank == 0:
        quiet = [comm.irecv(1, QUIET_TAG) for _ in range(n)]
        others = [comm.irecv(1) for _ in range(n // REQUESTS_PER_OTHER)]
    comm.barrier()
    with watch.running(comm):
        if comm.rank == 0:
            require(tw.wait_any(quiet) is quiet[0])
        else:
            for number in range(n // REQUESTS_PER_OTHER):
                time.sleep(1e-4)
                comm.send(number, 0)
            comm.send(None, 0, QUIET_TAG)
    if comm.rank == 0:
        require(tw.wait_all(others) == list(range(len(others))))
        require(all(request.cancel() for request in quiet[1:]))


def collectives(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    pairs = [comm.group([0, 1]) for _ in range(n)]
    comm.barrier()
    with watch.running(comm):
        if comm.rank == 1:
            comm.recv(0)
        barriers = [group.ibarrier() for group in pairs]
        if comm.rank == 0:
            comm.send("all are waiting", 1)
        tw.wait_all(barriers)


def channels(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    opened = [tw.Channel(comm, 1 - comm.rank, tag) for tag in range(n)]
    for tag, channel in enumerate(opened):
        if comm.rank == 0:
            channel.send(tag)
        else:
            require(channel.recv() == tag)
    comm.barrier()
    with watch.running(comm):
        for channel in opened:
            channel.close()


def gifts(comm: tw.Communicator, n: int, watch: Stopwatch) -> None:
    """The giver keeps them all, and a large one, so each must be remembered as given away."""
    arrays = [np.zeros(64 << 20, np.uint8), *np.arange(8.0 * n).reshape(n, 8)]

    def hand_over(array: np.ndarray) -> None:
        if comm.rank == 0:
            comm.send(array, 1, copy=False)
        else:
            require(comm.recv(0)[0] == array[0])

    hand_over(arrays[0])
    with watch.running(comm):
        for array in arrays[1:]:
            hand_over(array)


def cpu_seconds(trial: Trial, work: str, times: int) -> float:
    """Of both ranks together, in the function named `work`, with `times` the size as its n."""
    comm, watch = trial.library.comm, Stopwatch()
    globals()[work](comm, times * trial.size, watch)
    return float(sum(comm.all_gather(watch.seconds)))
