"""Finish a job although a rank dies halfway through.

    tensorwire run --keep-going -n 4 examples/keep_going.py

Rank 0 hands out tasks. The last rank kills itself with one in hand, so rank 0 gives that task to
another worker, and the survivors then carry on in a group of their own.
"""

import os
import signal

import numpy as np

import tensorwire as tw

TASKS = 20


def coordinate(comm: tw.Communicator) -> list[int]:
    """Get every task done, and return the ranks that are still alive."""
    waiting = list(range(TASKS))
    idle = list(range(1, comm.size))
    running: dict[tw.Request[int], tuple[int, int]] = {}
    results: dict[int, int] = {}
    while len(results) < TASKS:
        while waiting and idle:
            worker, task = idle.pop(), waiting.pop()
            comm.isend(task, worker)
            running[comm.irecv(worker)] = worker, task
        if not running:
            raise SystemExit("no worker is left")
        request = tw.wait_any(list(running))
        worker, task = running.pop(request)
        try:
            results[task] = request.wait()
            idle.append(worker)
        except tw.PeerLostError as error:
            print(f"rank {error.rank} is lost; task {task} goes to another worker")
            waiting.append(task)
    print(f"{len(results)} tasks done, total {sum(results.values())}")
    # Ranks learn of a death at different moments, so one of them decides who goes on.
    survivors = [0, *sorted(idle)]
    for worker in idle:
        comm.send(survivors, worker)
    return survivors


def work(comm: tw.Communicator) -> list[int]:
    while isinstance(message := comm.recv(0), int):
        if comm.rank == comm.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send(message**2, 0)
    return list(message)


with tw.init() as comm:
    survivors = coordinate(comm) if comm.rank == 0 else work(comm)
    with comm.group(survivors) as group:
        count = group.all_reduce(np.ones(1, np.int64))
        if group.rank == 0:
            print(f"{count[0]} of {comm.size} ranks carry on: {survivors}")
