"""What subscribers get, and when."""

import asyncio
import ctypes
import dataclasses
import itertools
import os
import threading

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, KIB, MIB, counter, in_thread, ranks, until_pending
from support.staging import MANY, gpu_ranks, numbers, simulate
from support.status import status, until_blocked
from support.versions import TWO_PATHS, both_sizes, number_of, patient, version

import tensorwire as tw


@both_sizes
@ranks(3, paths=("shm", "tcp", "tls"))
@patient
def test_each_subscriber_gets_the_newest_once(comm, nbytes):
    if comm.rank == 0:
        comm.barrier()
        with tw.Publisher(comm) as weights:
            assert weights.version == 0
            for numbers_now in ([1, 2, 3], [4]):
                assert [weights.publish(version(n, nbytes)) for n in numbers_now] == numbers_now
                comm.barrier()
                comm.barrier()
            assert weights.version == 4
        return
    if comm.rank == 1:  # Before its publisher.
        weights = tw.Subscriber(comm, 0)
        assert not weights.poll() and weights.version == 0
    comm.barrier()
    for newest in (3, 4):
        comm.barrier()
        if comm.rank == 2 and newest == 3:
            weights = tw.Subscriber(comm, 0)
        assert weights.poll() and weights.poll()
        assert number_of(weights.recv(timeout=0)) == weights.version == newest
        assert not weights.poll()
        with pytest.raises(tw.TimeoutError, match=f"a version newer than {newest}"):
            weights.recv(timeout=BRIEF)
        comm.barrier()


@ranks(2, paths=TWO_PATHS)
@patient
def test_poll_knows_of_a_version_that_a_message_has_followed(comm):
    weights = tw.Publisher(comm) if comm.rank == 0 else tw.Subscriber(comm, 0)
    for number in range(1, 300):
        if comm.rank == 0:
            weights.publish(number)
            comm.sendrecv(None, 1, 1)
        else:
            comm.recv(0)
            assert weights.poll() and tw.Subscriber(comm, 0).poll()
            assert weights.recv() == number and not weights.poll()
            comm.send(None, 0)


@ranks(2, paths=TWO_PATHS)
def test_any_value_arrives_as_by_a_send_and_as_it_was_when_published(comm):
    def values():
        grid = np.arange(600 * 600).reshape(600, 600)
        yield None
        yield "é" * 100_000
        yield {"long key" * 200_000: 1}
        yield [np.empty((0, 3)), b"x", np.float32(2), np.array(5), b"", np.ones(5000, "S3")]
        yield (b"odd", grid.T, grid[::-2, 1::3], np.broadcast_to(grid[0], (99, 600)), grid, grid)
        yield [grid[:20]] * 300

    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            for value in values():
                weights.publish(value)
                comm.recv(1)
            weights.publish(changed := np.ones(MIB))
            changed[:] = 0
            comm.barrier()
        return
    weights = tw.Subscriber(comm, 0)
    for value in values():
        got = weights.recv()
        np.testing.assert_equal(got, value)
        for leaf in got if isinstance(got, list | tuple) else []:
            assert not isinstance(leaf, np.ndarray) or (leaf.flags.carray and leaf.flags.aligned)
        comm.send(None, 0)
    comm.barrier()
    assert weights.recv().all()


@ranks(2, paths=TWO_PATHS, torch=True)
def test_a_model_loads_what_another_has_published(comm):
    import torch

    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 300))
        layers[1].weight = layers[0].weight
        return layers.append(torch.nn.BatchNorm1d(300)).bfloat16()

    torch.manual_seed(0)
    original = model().state_dict()
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            weights.publish(original)
            comm.barrier()
        return
    loaded, filled = model(), model()
    loaded.load_state_dict(tw.Subscriber(comm, 0).recv())
    before = filled[0].weight._version
    tw.Subscriber(comm, 0).recv_into(filled.state_dict())
    assert filled[0].weight._version > before
    for one in (loaded, filled):
        torch.testing.assert_close(one.state_dict(), original, rtol=0, atol=0)
    comm.barrier()


@gpu_ranks(2, paths=TWO_PATHS)
def test_arrays_on_a_gpu(comm):
    gpu, values = simulate(), numbers(MANY)
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            weights.publish({"there": gpu.holding(values), "here": values})
            comm.barrier()
        return
    got = tw.Subscriber(comm, 0).recv()
    assert gpu.holds(got["there"], values) and np.array_equal(got["here"], values)
    assert np.array_equal(tw.Subscriber(comm, 0).recv(device="cpu")["there"], values)
    out = {"here": gpu.holding(0 * values), "there": 0 * values}
    tw.Subscriber(comm, 0).recv_into(out)
    assert gpu.holds(out["here"], values) and np.array_equal(out["there"], values)
    comm.barrier()


@both_sizes
@ranks(2, paths=TWO_PATHS)
def test_a_misfit_touches_nothing_and_is_not_lost_or_left_stale(comm, nbytes):
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            weights.publish(version(1, nbytes))
            for number in (2, 3):
                comm.recv(1)
                weights.publish(version(number, nbytes))
                comm.send(None, 1)
        return
    weights, out = tw.Subscriber(comm, 0), version(0, nbytes)

    def misfit():
        wrong = out | {"tiny": np.zeros(4, "i4")}
        with pytest.raises(tw.MismatchError, match=r"published version.*still be received") as info:
            weights.recv_into(wrong)
        assert info.value.path == ("tiny",) and number_of(wrong) == weights.version

    misfit()
    filled = weights.recv_into(dict(reversed(out.items())))
    assert (filled.source, filled.nbytes) == (0, sum(leaf.nbytes for leaf in out.values()))
    assert number_of(out) == weights.version == 1
    comm.sendrecv(None, 0, 0)
    with pytest.raises(tw.MismatchError):
        weights.recv_into([])
    comm.sendrecv(None, 0, 0)
    weights.recv_into(out)
    assert number_of(out) == weights.version == 3


@ranks(2, paths=TWO_PATHS)
@patient
def test_subscribers_are_served_while_the_publisher_holds_the_gil(comm):
    gate = comm.side.folder / "gate"
    if comm.rank == 0:
        os.mkfifo(gate)
        with tw.Publisher(comm) as weights:
            weights.publish(version(1))
            comm.barrier()
            os.close(ctypes.PyDLL(None).open(bytes(gate), os.O_RDONLY))
        return
    comm.barrier()
    for _ in range(20):
        with tw.Subscriber(comm, 0) as weights:
            assert weights.poll() and number_of(weights.recv()) == 1
    os.close(os.open(gate, os.O_WRONLY))


@ranks(3, paths=TWO_PATHS)
def test_nobody_sees_parts_of_two_versions(comm):
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            stops = [comm.irecv(peer) for peer in (1, 2)]
            while not all(stop.done() for stop in stops):
                weights.publish(version(weights.version + 1, 512 * KIB))
        return
    weights, out, held = tw.Subscriber(comm, 0), version(0, 512 * KIB), {}
    for turn in range(40):
        before = weights.version
        if comm.rank == 1:
            weights.recv_into(out)
        else:
            out = held[turn % 7] = weights.recv()
            out["tiny"][:] = weights.version
        assert number_of(out) == weights.version > before
        assert len({number_of(value) for value in held.values()}) == len(held)
    comm.send(None, 0)


@ranks(2, paths=TWO_PATHS)
@patient
def test_nothing_moves_to_a_rank_that_does_not_ask(comm):
    weights = tw.Publisher(comm) if comm.rank == 0 else tw.Subscriber(comm, 0)
    comm.side.meet()
    if comm.rank == 0:
        weights.publish(version(1))
        comm.send(None, 1)
        comm.recv(1)
        assert counter(comm, "bytes_sent", 1) == 0
    else:
        comm.recv(0)
        assert weights.poll() and comm.probe(tw.ANY, tw.ANY) is None
        comm.send(None, 0)


@ranks(3, paths=TWO_PATHS)
def test_names_groups_and_ranks_are_apart(comm):
    group = comm.group([2, 1, 0])
    places = [*itertools.product([comm, group], ["", "critic"])]
    publishers = [tw.Publisher(*place) for place in places]
    for number, (within, _) in enumerate(places):
        publishers[number].publish(version(10 * within.rank + number, 128 * KIB))
    for src, (number, (within, name)) in itertools.product(range(3), enumerate(places)):
        twins = [tw.Subscriber(within, src, name) for _ in range(2)]
        assert [number_of(twin.recv()) for twin in twins] == [10 * src + number] * 2
    assert not tw.Subscriber(comm, 0, "other").poll()
    comm.barrier()


@ranks(1, paths=["shm"])
def test_threads_share_a_publisher_and_a_subscriber(comm):
    with tw.Publisher(comm) as weights:
        shared = tw.Subscriber(comm, 0)
        readers = [in_thread(lambda: [int(value[0]) for value in shared]) for _ in range(3)]
        until_pending(comm, 3)

        def write(first):
            return [weights.publish(np.full(20_000, first + n)) for n in range(50)]

        writers = [in_thread(write, first) for first in (0, 100)]
        assert sorted(n for writer in writers for n in writer.result()) == [*range(1, 101)]
    got = [number for reader in readers for number in reader.result()]
    assert len(set(got)) == len(got) and shared.version == 100


@ranks(1, paths=["shm"])
@patient
def test_under_asyncio(comm):
    async def main():
        threads = threading.active_count()
        async with tw.Subscriber(comm, 0) as weights:
            async with tw.Publisher[dict](comm) as publisher:
                with pytest.raises(tw.TimeoutError, match="first version"):
                    await weights.arecv(timeout=BRIEF)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(weights.arecv(), BRIEF)
                asyncio.get_running_loop().call_soon(publisher.publish, version(1))
                assert number_of(await weights.arecv()) == 1
                publisher.publish(version(2))
            assert [number_of(value) async for value in weights] == [2]
        assert threading.active_count() == threads

    asyncio.run(main())
    wait_until(lambda: comm.stats()["pending"] == comm.stats()["unmatched"] == 0)


@ranks(1, paths=["shm"])
def test_bad_arguments_change_nothing(comm):
    with tw.Publisher(comm, "a") as weights:
        for error, text, call in [
            (ValueError, "open publisher named 'a'", lambda: tw.Publisher(comm, "a")),
            (TypeError, "name must be a str", lambda: tw.Publisher(comm, 0)),
            (TypeError, "expected a communicator", lambda: tw.Subscriber(None, 0)),
            (ValueError, "src", lambda: tw.Subscriber(comm, 1)),
            (ValueError, "ANY", lambda: tw.Subscriber(comm, tw.ANY)),
            (TypeError, r"\['x'\]", lambda: weights.publish({"x": object()})),
            (ValueError, "timeout", lambda: tw.Subscriber(comm, 0).recv(timeout=-1)),
        ]:
            with pytest.raises(error, match=text):
                call()
        assert weights.version == 0 and weights.publish(np.ones(2)) == 1
        subscriber = tw.Subscriber(comm, 0, "a")
        with pytest.raises(ValueError, match="read-only"):
            subscriber.recv_into(np.frombuffer(bytes(16)))
        assert subscriber.recv().all()
        many = [tw.Subscriber(comm, 0) for _ in range(16383)]
        with pytest.raises(ValueError, match="at most 16384"):
            tw.Subscriber(comm, 0)
        many.pop()
        assert tw.Subscriber(comm, 0, "a").recv().all()


@ranks(2, paths=TWO_PATHS)
def test_registered_types_slices_and_plain_leaves(comm):
    @tw.register
    @dataclasses.dataclass
    class Policy:
        step: int
        note: str
        rows: np.ndarray

    table, chosen = np.arange(200_000).reshape(50, -1), [7, 3, 3, 49]
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            weights.publish(Policy(5, "é" * 5000, tw.take(table, chosen)))
            comm.barrier()
        return
    got = tw.Subscriber(comm, 0).recv()
    assert (type(got), got.step) == (Policy, 5) and np.array_equal(got.rows, table[chosen])
    out = np.zeros_like(table)
    with tw.Subscriber(comm, 0) as weights:
        filled = weights.recv_into(Policy(0, "", tw.take(out, [0, 9, 2, 4])))
    comm.barrier()
    assert (filled.value.step, filled.value.note) == (5, "é" * 5000)
    assert np.array_equal(out[[0, 9, 2, 4]], table[chosen]) and not out[1].any()


@ranks(1, paths=["shm"])
def test_a_version_that_cannot_be_built_is_not_lost(comm):
    class Brittle:
        pass

    tw.register(Brittle, lambda _: 0, lambda zero: 1 / zero, name="Brittle")
    with tw.Publisher(comm) as publisher, tw.Subscriber(comm, 0) as weights:
        publisher.publish(Brittle())
        with pytest.raises(tw.MismatchError, match=r"'Brittle'.*ZeroDivisionError.*not lost"):
            weights.recv()
        assert weights.poll() and weights.version == 0
        with tw.as_unregistered():
            assert weights.recv().value == 0


@ranks(2, paths=["shm"])
@patient
def test_status_says_what_a_subscriber_waits_for(comm):
    if comm.rank == 1:
        comm.recv(0)
        weights = tw.Subscriber(comm, 0)
        assert not weights.poll()  # With its answer here, nothing ends the wait below.
        comm.send(None, 0)
        assert [*weights] == []
        return
    with tw.Publisher(comm):
        comm.sendrecv(None, 1, 1)
        until_blocked(comm.side.pids[1])
        assert "to receive a published version from rank 0" in status("--job", os.getpid())
