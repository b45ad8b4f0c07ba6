"""Whole pygloo programs, checked against NumPy. They run on the real pygloo too."""

import numpy as np
import pytest
from support import pygloo_programs
from support.children import hear, tell
from support.hosts import Network
from support.pygloo_programs import connect
from support.ranks import in_thread

from tensorwire.compat import pygloo

INT64 = pygloo.glooDataType_t.glooInt64


def join(place):
    return connect(pygloo, place.rank, place.size, pygloo.rendezvous.FileStore(str(place.folder)))


@pytest.mark.parametrize(("size", "transport"), [(2, "auto"), (3, "auto"), (3, "tcp"), (5, "auto")])
def test_random_programs(pygloo_forker, size, transport):
    def program(place):
        context = join(place)
        way = context._comm.transport((place.rank + 1) % size)
        return way, pygloo_programs.run(pygloo, context, seed=size)

    for way, record in pygloo_forker.run(size, program, env={"TENSORWIRE_TRANSPORT": transport}):
        assert way == {"auto": "shm", "tcp": "tcp"}[transport]
        assert {step.split()[0] for step, _, _ in record} == set(pygloo_programs.CALLS)
        assert [step for step, _, right in record if not right] == []


def test_bitwise_ops(pygloo_forker):
    def program(place):
        context, results = join(place), []
        for op in (pygloo.BAND, pygloo.BOR, pygloo.BXOR):
            x = np.array([0b0110 << place.rank])
            pygloo.allreduce(context, x.ctypes.data, x.ctypes.data, 1, INT64, op)
            results.append(x[0])
        return results

    assert pygloo_forker.run(2, program) == [[0b0100, 0b1110, 0b1010]] * 2


@pytest.mark.parametrize("count", [3, 200_000])
def test_an_input_may_lie_anywhere_in_the_output(pygloo_forker, count):
    def program(place):
        context, rank = join(place), place.rank
        whole = np.arange(3 * count)
        parts = whole.reshape(3, count)

        x = np.resize(parts[rank], 3 * count)
        pygloo.allgather(context, x.ctypes.data, x.ctypes.data, count, INT64)
        assert np.array_equal(x, whole)

        x = np.resize(parts[rank], 3 * count)
        pygloo.gather(context, x.ctypes.data, x.ctypes.data, count, INT64, root=2)
        assert rank != 2 or np.array_equal(x, whole)

        x = parts.copy()
        pygloo.scatter(context, [row.ctypes.data for row in x], x.ctypes.data, count, INT64, root=1)
        assert np.array_equal(x[0], parts[rank])

        x = whole.copy()
        pygloo.reduce_scatter(context, x.ctypes.data, x.ctypes.data, x.size, [count] * 3, INT64)
        assert np.array_equal(x[:count], 3 * parts[rank])

    pygloo_forker.run(3, program)


def test_buffers_that_are_not_used_may_be_null(pygloo_forker):
    def program(place):
        context, root = join(place), place.rank == 0
        x, out = np.array([5, 6]), np.zeros(4, int)
        target = out.ctypes.data if root else 0
        pygloo.gather(context, x.ctypes.data, target, 2, INT64)
        pygloo.reduce(context, x.ctypes.data, target, 1, INT64)
        pygloo.reduce_scatter(context, x.ctypes.data, target and target + 24, 1, [1, 0], INT64)
        pygloo.scatter(context, [target, target + 8] if root else [], x.ctypes.data, 1, INT64)
        return out.tolist(), x[0]

    assert pygloo_forker.run(2, program) == [([10, 6, 5, 10], 10), ([0, 0, 0, 0], 6)]


def test_an_address_may_be_used_again_for_other_data(pygloo_forker):
    def program(place):
        context = join(place)
        for step in range(200):
            x = np.full(1 + step % 3, step * (1 - place.rank))
            (pygloo.recv if place.rank else pygloo.send)(
                context, x.ctypes.data, x.size, INT64, 1 - place.rank
            )
            assert (x == step).all()

    pygloo_forker.run(2, program)


def test_collectives_with_different_tags_do_not_mix(pygloo_forker):
    def program(place):
        context = join(place)

        def total(tag):
            x = np.array([tag])
            pygloo.allreduce(context, x.ctypes.data, x.ctypes.data, 1, INT64, tag=tag)
            return x[0]

        if place.rank == 0:
            return {tag: total(tag) for tag in (1, 10, 2**32 - 1)}
        threads = {tag: in_thread(total, tag) for tag in (2**32 - 1, 10, 1)}
        return {tag: thread.result() for tag, thread in threads.items()}

    assert pygloo_forker.run(2, program) == [{tag: 2 * tag for tag in (1, 10, 2**32 - 1)}] * 2


def test_the_device_chooses_the_network_between_hosts(tmp_path):
    def program(rank, field, value):
        attributes = pygloo.transport.uv.attr()
        setattr(attributes, field, value)
        context = pygloo.rendezvous.Context(rank, 2)
        store = pygloo.rendezvous.FileStore(str(tmp_path))
        context.connectFullMesh(store, pygloo.transport.uv.CreateDevice(attributes))
        x = np.full(1 << 17, rank + 1)
        pygloo.allreduce(context, x.ctypes.data, x.ctypes.data, x.size, INT64)
        tell(set(x.tolist()))
        hear()

    with Network(2, subnets=2) as network:
        a, b = network.hosts
        ranks = (
            a.start(program, 0, "hostname", a.addresses[1]),
            b.start(program, 1, "iface", "eth1"),
        )
        assert [rank.hear() for rank in ranks] == [{3}, {3}]
        assert a.bytes_sent(1) > 1 << 19 > a.bytes_sent(0)
