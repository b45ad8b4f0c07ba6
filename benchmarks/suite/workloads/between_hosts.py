"""Single calls between test hosts. Each also records how many bytes its host sent."""

import time
from typing import Any

import psutil

from benchmarks.suite.trial import Call, Trial, require, verify
from benchmarks.suite.workloads.collectives import Collective

LAYERS = 32
BIAS_ELEMENTS = 256


def least_share(call: str, hosts: int) -> float:
    """The share of the whole array that some host must send, if all have as many ranks."""
    if call == "broadcast":
        return 1
    elsewhere = 1 - 1 / hosts
    return 2 * elsewhere if call == "all_reduce" else elsewhere


def _bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


def _observe(trial: Trial, run: Call, least_bytes: float) -> tuple[float, Any]:
    """The seconds until every rank is done, and the call's result."""
    before = _bytes_sent()
    trial.library.barrier()
    began = time.perf_counter()
    result = run()
    trial.library.barrier()
    seconds = time.perf_counter() - began
    trial.traffic = (_bytes_sent() - before) / least_bytes
    return seconds, result


def collective(trial: Trial, call: str, hosts: int) -> float:
    prepared = Collective(trial, call, "torch")
    nbytes = max(prepared.given.nbytes, prepared.out.nbytes)
    seconds, _ = _observe(trial, prepared.run, nbytes * least_share(call, hosts))
    prepared.check()
    return seconds


def state_dict(trial: Trial) -> float:
    """A broadcast of large weights and small biases, which the receivers allocate."""
    weights = max(1, trial.size // 4 // LAYERS - BIAS_ELEMENTS)
    counts = {
        f"layers.{layer}.{name}": count
        for layer in range(LAYERS)
        for name, count in (("weight", weights), ("bias", BIAS_ELEMENTS))
    }
    state = None
    if trial.leads:
        state = {name: trial.array(seed, count=counts[name]) for seed, name in enumerate(counts)}
    comm = trial.library.comm
    seconds, arrived = _observe(trial, lambda: comm.broadcast(state), 4 * sum(counts.values()))
    require([(name, x.size) for name, x in arrived.items()] == [*counts.items()])
    for seed, x in enumerate(arrived.values()):
        verify([x], seed)
    return seconds
