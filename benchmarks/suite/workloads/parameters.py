"""A client's `"get"` or `"store"` of a tensor that rank 0 serves."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.suite.trial import Trial, mean_seconds, verify
from tensorwire import params

GET, STORE, STOP = range(3)
Command = Callable[[torch.Tensor], object]


def _time_client(trial: Trial, call: str, get: Command, store: Command) -> float:
    x, served = trial.array(1, "torch"), trial.array(2, "torch")
    step = partial(get if call == "get" else store, x)
    mean_seconds(step, 2)
    seconds = mean_seconds(step, max(3, min(1000, (64 << 20) // trial.size)))
    get(served)
    verify([x, served], 0 if call == "get" else 1)
    return seconds


def server(trial: Trial, call: str) -> float:
    if trial.leads:
        params.Server(trial.library.comm, {"weights": trial.array(0, "torch")}).serve()
        return 0.0
    with params.Client(trial.library.comm) as client:
        get, store = partial(client.get, "weights"), partial(client.store, "weights")
        return _time_client(trial, call, get, store)


def command_loop(trial: Trial, call: str) -> float:
    """As lean as it can be: numbered keys, ready buffers, no checks, and no answer to a store."""
    if trial.leads:
        values, header = [trial.array(0, "torch")], torch.zeros(2, dtype=torch.int64)
        while True:
            dist.recv(header, 1)
            command, key = header.tolist()
            if command == STOP:
                return 0.0
            (dist.send if command == GET else dist.recv)(values[key], 1)
    headers = torch.tensor([[GET, 0], [STORE, 0], [STOP, 0]]).unbind()

    def ask(command: int, move: Callable[..., object], x: torch.Tensor) -> None:
        dist.send(headers[command], 0)
        move(x, 0)

    seconds = _time_client(
        trial, call, partial(ask, GET, dist.recv), partial(ask, STORE, dist.send)
    )
    dist.send(headers[STOP], 0)
    return seconds
