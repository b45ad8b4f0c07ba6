"""Moving a tensor from one Ray actor to another. The suite's one rank is Ray's driver.

A transfer ends when whoever started it knows that the receiver has read every page of it.
"""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray.experimental.collective import create_collective_group
from ray.util import collective

import tensorwire.ray
from benchmarks.suite.trial import Trial, mean_seconds, require

TURN_SECONDS = 0.05


def _read(x: Any) -> None:
    require((x.numpy() if isinstance(x, torch.Tensor) else x)[::4096].all())


def _median_seconds(transfer: Callable[[], object]) -> float:
    """Not the mean, which Ray's occasional long pauses would decide."""
    transfer()
    times: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while time.perf_counter() < deadline or len(times) < 2:
        times.append(mean_seconds(transfer, 1))
    return statistics.median(times)


@ray.remote(num_cpus=0)
class Side:
    def prepare(self, nbytes: int) -> None:
        self.tensor = torch.ones(nbytes, dtype=torch.uint8)
        self.comm = tensorwire.ray.communicator()

    def give(self, kind: str) -> Any:
        return self.tensor.numpy() if kind == "numpy" else self.tensor

    @ray.method(tensor_transport="gloo")
    def give_gloo(self) -> torch.Tensor:
        return self.tensor

    @ray.method(tensor_transport="tensorwire")
    def give_tensorwire(self) -> torch.Tensor:
        return self.tensor

    def take(self, x: Any) -> None:
        _read(x)

    def send(self) -> None:
        self.comm.send(self.tensor, 1)

    def recv(self) -> None:
        _read(self.comm.recv(0))

    def call(self, peer: Any, kind: str) -> float:
        return _median_seconds(lambda: ray.get(peer.take.remote(self.give(kind))))

    def exchange(self, group: str | None) -> float:
        """The receiver answers each tensor with one byte. A tensor of zeros ends the turn."""
        send, recv = self.comm.send, self.comm.recv_into
        if group:
            send = functools.partial(collective.send, group_name=group)
            recv = functools.partial(collective.recv, group_name=group)
        answer, contents = torch.ones(1, dtype=torch.uint8), self.tensor.numpy()
        if self.comm.rank == 0:
            seconds = _median_seconds(lambda: (send(self.tensor, 1), recv(answer, 1)))
            send(torch.zeros_like(self.tensor), 1)
            return seconds
        recv(self.tensor, 0)
        while contents[0]:
            _read(contents)
            send(answer, 0)
            recv(self.tensor, 0)
        return 0.0


@functools.cache
def _actors(second_host: str) -> tuple[Any, Any, dict[str, str]]:
    """Also the name of each backend's group."""
    if not ray.is_initialized():
        head = os.environ["RAY_ADDRESS"]
        ray.init(head, namespace="bench", log_to_driver=False, _node_ip_address=head.split(":")[0])
    actors = [Side.options(resources={host: 1}).remote() for host in ("host0", second_host)]
    tensorwire.ray.connect(actors)
    gloo = create_collective_group(actors, backend="gloo").name
    collective.create_collective_group(actors, 2, [0, 1], "tensorwire", second_host)
    return *actors, {"gloo": gloo, "tensorwire": second_host}


def transfer(trial: Trial, second_host: str, between: str, way: str) -> float:
    """`between` is `"running actors"`, or `"tasks"` that the driver submits for each end.

    The `way` is the object store (`"numpy"`, `"torch"`), Ray's own calls on a backend or a
    transport (`"gloo"`, `"tensorwire"`), or our `"communicator"`.
    """
    a, b, groups = _actors(second_host)
    ray.get([actor.prepare.remote(trial.size) for actor in (a, b)])
    if between == "tasks":
        submit = {
            "communicator": lambda: [a.send.remote(), b.recv.remote()],
            "gloo": lambda: b.take.remote(a.give_gloo.remote()),
            "tensorwire": lambda: b.take.remote(a.give_tensorwire.remote()),
        }.get(way, lambda: b.take.remote(a.give.remote(way)))
        return _median_seconds(lambda: ray.get(submit()))
    if way in ("numpy", "torch"):
        return ray.get(a.call.remote(b, way))
    return max(ray.get([actor.exchange.remote(groups.get(way)) for actor in (a, b)]))
