"""Times moving a tensor from one Ray actor to another in each way there is, taking turns.

    python benchmarks/against_ray.py [--across-nodes]    # on a running Ray cluster
    make bench-ray                                       # on two test hosts; needs root

A transfer ends when whoever started it knows that the receiver has read every page of it.
"""

import argparse
import functools
import statistics
import time
import uuid

import ray
import torch
from ray.experimental.collective import create_collective_group
from ray.util import collective

import tensorwire.ray

SIZES = {"8 B": 8, "4 KiB": 1 << 12, "256 KiB": 1 << 18, "4 MiB": 1 << 22, "64 MiB": 1 << 26}
TURN_SECONDS = 0.05


def read(x):
    pages = (x.numpy() if isinstance(x, torch.Tensor) else x)[::4096]
    assert pages.all()


def seconds_each(transfer):
    transfer()
    times, deadline = [], time.perf_counter() + TURN_SECONDS
    while (started := time.perf_counter()) < deadline or len(times) < 2:
        transfer()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@ray.remote(num_cpus=0)
class Side:
    def prepare(self, nbytes, gloo_group):
        self.tensor = torch.ones(nbytes, dtype=torch.uint8)
        self.comm = tensorwire.ray.communicator()
        self.groups = {"gloo": gloo_group, "tensorwire": "ours"}

    def give(self, kind):
        return self.tensor.numpy() if kind == "numpy" else self.tensor

    @ray.method(tensor_transport="gloo")
    def give_gloo(self):
        return self.tensor

    @ray.method(tensor_transport="tensorwire")
    def give_tensorwire(self):
        return self.tensor

    def take(self, x):
        read(x)

    def send(self):
        self.comm.send(self.tensor, 1)

    def recv(self):
        read(self.comm.recv(0))

    def call(self, peer, kind):
        return seconds_each(lambda: ray.get(peer.take.remote(self.give(kind))))

    def exchange(self, way):
        """The receiver answers each tensor with one byte. A tensor of zeros ends the turn."""
        send, recv = self.comm.send, self.comm.recv_into
        if way in self.groups:
            send = functools.partial(collective.send, group_name=self.groups[way])
            recv = functools.partial(collective.recv, group_name=self.groups[way])
        answer, contents = torch.ones(1, dtype=torch.uint8), self.tensor.numpy()
        if self.comm.rank == 0:
            seconds = seconds_each(lambda: (send(self.tensor, 1), recv(answer, 1)))
            send(torch.zeros_like(self.tensor), 1)
            return seconds
        recv(self.tensor, 0)
        while contents[0]:
            read(contents)
            send(answer, 0)
            recv(self.tensor, 0)


def ways(a, b):
    """Two tables, of each way to measure one transfer."""

    def by_driver(submit):
        return lambda: seconds_each(lambda: ray.get(submit()))

    def exchanged(way):
        return lambda: ray.get([a.exchange.remote(way), b.exchange.remote(way)])[0]

    return {
        "Between actors that are running a task": {
            "object store, NumPy": lambda: ray.get(a.call.remote(b, "numpy")),
            "object store, torch": lambda: ray.get(a.call.remote(b, "torch")),
            "Gloo backend": exchanged("gloo"),
            "tensorwire backend": exchanged("tensorwire"),
            "tensorwire communicator": exchanged("communicator"),
        },
        "With a task for each end of each transfer, submitted by the driver": {
            "object store, NumPy": by_driver(lambda: b.take.remote(a.give.remote("numpy"))),
            "object store, torch": by_driver(lambda: b.take.remote(a.give.remote("torch"))),
            "Gloo transport": by_driver(lambda: b.take.remote(a.give_gloo.remote())),
            "tensorwire transport": by_driver(lambda: b.take.remote(a.give_tensorwire.remote())),
            "tensorwire communicator": by_driver(lambda: [a.send.remote(), b.recv.remote()]),
        },
    }


def start_actors(across_nodes):
    own = ray.util.get_node_ip_address()
    others = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
    others.remove(own)
    if across_nodes and not others:
        raise SystemExit("--across-nodes needs a cluster of two nodes")
    hosts = own, others[0] if across_nodes else own
    return [Side.options(resources={f"node:{host}": 0.01}).remote() for host in hosts]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--across-nodes", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ray.init(address="auto", namespace=uuid.uuid4().hex, log_to_driver=False)
    actors = start_actors(options.across_nodes)
    tensorwire.ray.connect(actors)
    gloo_group = create_collective_group(actors, backend="gloo").name
    collective.create_collective_group(actors, 2, [0, 1], "tensorwire", "ours")
    for title, table in ways(*actors).items():
        print(f"\n{title}, in µs:\n\n| Size | {' | '.join(table)} |\n|---|{'--:|' * len(table)}")
        for size, nbytes in SIZES.items():
            ray.get([actor.prepare.remote(nbytes, gloo_group) for actor in actors])
            rounds = [[measure() for measure in table.values()] for _ in range(options.rounds)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {size} |", *(f"{seconds * 1e6:,.0f} |" for seconds in medians), flush=True)
    ray.kill(ray.get_actor("info_ours"))  # Ray's record of the group would outlive this job.


if __name__ == "__main__":
    main()
