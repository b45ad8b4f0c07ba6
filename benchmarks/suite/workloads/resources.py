"""What a rank costs in processor time and memory, and how long many take to join."""

import time

import numpy as np

from benchmarks.suite import system
from benchmarks.suite.trial import Trial, fill, require, verify

IDLE_SECONDS = 1.0
SETTLING_SECONDS = 5.0


def idle_processor(trial: Trial) -> float:
    """The share of a core that all of a rank's threads use while it is blocked in a receive."""
    library = trial.library
    x = trial.array(library.rank)
    if trial.leads:
        time.sleep(IDLE_SECONDS)
        for peer in range(1, library.size):
            library.send(x, peer)
        return 0.0
    began, used = time.perf_counter(), time.process_time()
    library.recv_into(x, 0)
    share = (time.process_time() - used) / (time.perf_counter() - began)
    verify([x], 0)
    return share


def added_memory(trial: Trial, shape: str) -> float:
    """How far one transfer lifts a rank's peak resident memory above the arrays themselves."""
    library, x = trial.library, trial.array(trial.library.rank)
    value = x
    if shape == "tree":
        value = dict(enumerate(np.array_split(x, 16)))
    elif shape == "strided" and trial.leads:
        value = np.repeat(x, 2)[::2]
    library.barrier()
    system.forget_peak()
    before = system.resident_bytes()
    (library.send if trial.leads else library.recv_into)(value, trial.peer)
    added = system.peak_bytes() - before
    verify([x], 0)
    return max(0, added)


def kept_memory(trial: Trial) -> float:
    """What a receiver still holds a while after it dropped all that `recv` had allocated."""
    comm, before = trial.library.comm, system.resident_bytes()
    if trial.leads:
        x = trial.array(0)
        for _ in range(8):
            comm.send(x, 1)
        return 0.0
    verify([comm.recv(0) for _ in range(8)], 0)
    time.sleep(SETTLING_SECONDS)
    return max(0, system.resident_bytes() - before)


def group_memory(trial: Trial, used: bool) -> float:
    """Resident memory gained from `size` open groups. If `used`, each has run collectives."""
    comm = trial.library.comm
    x, total = np.empty(256, np.float32), sum(range(comm.size))
    before = system.resident_bytes()
    groups = [comm.group(range(comm.size)) for _ in range(trial.size)]
    for index, group in enumerate(groups if used else []):
        group.barrier()
        x[:] = index + comm.rank
        require((group.all_reduce(x) == index * comm.size + total).all())
        x[:] = index + comm.rank
        require((group.broadcast_into(x) == index).all())
    comm.barrier()
    return max(0, system.resident_bytes() - before)


def joining(trial: Trial, since: str) -> float:
    """Seconds from the last rank's `"call"` of `init`, or its `"start"`, until all have joined."""
    library = trial.library
    assert library.joining is not None
    began = library.joining.called if since == "call" else system.process_start()
    return float(library.joining.returned - max(library.comm.all_gather(began)))


def idle_memory(trial: Trial) -> float:
    """Resident memory gained since before `import tensorwire`, with every link well used."""
    library, comm = trial.library, trial.library.comm
    assert library.joining is not None
    x = fill(np.empty(trial.size // 4, np.float32), library.rank)
    for _ in range(8):
        for sender, arrived in enumerate(comm.all_gather(x)):
            require(arrived[0] == sender)
    del arrived
    comm.barrier()
    time.sleep(SETTLING_SECONDS)
    return system.resident_bytes() - library.joining.resident_before
