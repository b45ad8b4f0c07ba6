"""Ray actors that run whatever function a test gives them."""

import sys

import ray
from ray.experimental import internal_kv
from support.children import DEADLINE

import tensorwire.ray  # noqa: F401


@ray.remote(num_cpus=0)
class Runner:
    def run(self, function, *args):
        return function(*args)

    @ray.method(tensor_transport="tensorwire")
    def produce(self, function, *args):
        return function(*args)


def start(host, kind=Runner, **options):
    return kind.options(resources={host: 1}, **options).remote()


def ship_by_value(module_name):
    """Actors cannot import a test's module."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[module_name])


def keys_in_ray():
    return internal_kv._internal_kv_list(b"", namespace=b"tensorwire")


def get(refs):
    return ray.get(refs, timeout=DEADLINE)


def on(actor, function, *args):
    return get(actor.run.remote(function, *args))


def on_all(actors, function, *args):
    """Each actor's `function(rank, *args)`."""
    return get([actor.run.remote(function, rank, *args) for rank, actor in enumerate(actors)])
