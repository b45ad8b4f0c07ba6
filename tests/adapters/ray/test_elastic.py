"""Groups that regroup, and restarted actors that come back into them."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from support.children import DEADLINE, wait_until
from support.manual import code_for
from support.ray_actors import get, keys_in_ray, on, on_all, ship_by_value, start

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.ray import communicator, connect
from tensorwire.ray._jobs import Job
from tensorwire.ray._service import FetchService
from tensorwire.ray._store import RayStore

pytestmark = pytest.mark.interop

ship_by_value(__name__)

MANUALS_LOOP = code_for("test_a_killed_ray_actor_comes_back_last")[0]


@pytest.fixture(scope="module")
def phoenixes(cluster):
    """One on each node, which Ray restarts any number of times."""
    pair = [start(host, max_restarts=-1, max_task_retries=-1) for host in ("host0", "host1")]
    yield pair
    for actor in pair:
        ray.kill(actor)


@contextlib.contextmanager
def elastic(members):
    with connect(members, elastic=True, timeout=DEADLINE) as group:
        yield group
    assert keys_in_ray() == []


def kill(victim, witness):
    """`ray.kill` returns before the actor has died."""
    rank = on(victim, lambda: communicator().rank)
    ray.kill(victim, no_restart=False)
    on(witness, lambda: wait_until(lambda: rank in communicator().lost))


def in_each(members, method):
    return get([actor.__ray_call__.remote(method) for actor in members])


def recover(_, size):
    exec(MANUALS_LOOP, names := {})
    return names["regroup_until"](size).rank


def regroup(_):
    comm = communicator().regroup()
    assert communicator() is comm
    return comm.rank, int(comm.all_reduce(np.array(1)))


def produce(actor, number):
    return actor.produce.remote(torch.full, (50_000,), number)


def consume(actor, ref):
    return on(actor, lambda tensor: tensor.unique().item(), ref)


def test_any_actor_comes_back_again_and_again(actors, phoenixes):
    near, far = phoenixes
    members = [near, far, actors[0]]
    with elastic(members):
        for victim, ranks in ((near, [2, 0, 1]), (far, [1, 2, 0]), (far, [1, 2, 0])):
            kill(victim, actors[0])
            assert on_all(members, recover, 3) == ranks
            assert on_all(members, regroup) == [(rank, 3) for rank in ranks]
        links = on(near, lambda: [*map(communicator().transport, range(3))])
        assert links == ["shm", "self", "tcp"]
        assert on(far, lambda: communicator().timeout) == DEADLINE
        in_each(members, lambda actor: setattr(actor, "kept", communicator()))
    assert in_each(members, lambda actor: vars(actor).pop("kept").closed) == [True] * 3
    with pytest.raises(tw.Error, match="no communicator named 'default'"):
        on(far, communicator)


@pytest.mark.filterwarnings("ignore:RDT ObjectRef.* is being passed back")
def test_tensors_from_before_and_after_a_regroup_reach_every_member(actors, phoenixes):
    victim = phoenixes[0]
    members = [victim, *actors]
    with elastic(members):
        lost, *old = [produce(actor, number) for number, actor in enumerate(members[:3])]
        assert [consume(actors[2], ref) for ref in (lost, *old)] == [0, 1, 2]
        kill(victim, actors[0])

        assert on(victim, lambda: communicator().size) == 1
        early = produce(victim, 3)
        for consumer, ref in ((victim, old[0]), (actors[0], early)):
            with pytest.raises(ray.exceptions.RayTaskError, match="has yet to regroup"):
                consume(consumer, ref)

        assert on_all(members, recover, 4) == [3, 0, 1, 2]
        with pytest.raises(ray.exceptions.RayTaskError, match="it has died"):
            consume(actors[0], lost)
        refs = [*old, early, produce(victim, 4), produce(actors[1], 5)]
        for consumer in members:
            assert [consume(consumer, ref) for ref in refs] == [1, 2, 3, 4, 5]


def test_a_producer_that_was_left_alone_serves_those_who_come_back(actors, phoenixes):
    members = [*phoenixes, actors[2]]
    with elastic(members):
        ref = produce(actors[2], 7)
        assert consume(phoenixes[0], ref) == 7
        for victim in phoenixes:
            kill(victim, actors[2])
        ranks = on_all(members, recover, 3)
        assert (ranks[2], sorted(ranks)) == (0, [0, 1, 2])
        assert [consume(actor, ref) for actor in phoenixes] == [7, 7]


def test_a_request_that_a_regroup_overtakes_fails_and_can_be_repeated(actors, phoenixes):
    def hold_one_answer(actor):
        asked, released, answer = threading.Event(), threading.Event(), FetchService._answer

        def held(*arguments):
            FetchService._answer = answer
            asked.set()
            released.wait(DEADLINE)
            answer(*arguments)

        FetchService._answer, actor.asked, actor.released = held, asked, released

    def start_fetch(actor, refs):
        pool = ThreadPoolExecutor(1)
        actor.fetch = pool.submit(get, refs[0])
        pool.shutdown(wait=False)

    producer, consumer, victim = members = [*actors[:2], phoenixes[0]]
    with elastic(members):
        kill(victim, producer)
        assert on_all(members[:2], regroup) == [(0, 2), (1, 2)]
        ref = produce(producer, 8)
        in_each([producer], hold_one_answer)
        get(consumer.__ray_call__.remote(start_fetch, [ref]))
        assert in_each([producer], lambda actor: vars(actor).pop("asked").wait(DEADLINE)) == [True]
        assert on_all(members, recover, 3) == [0, 1, 2]
        [error] = in_each([consumer], lambda actor: repr(vars(actor).pop("fetch").exception()))
        in_each([producer], lambda actor: vars(actor).pop("released").set())
        assert "regroup() has replaced" in error
        assert consume(consumer, ref) == 8


def test_the_transfer_group_follows_a_regroup_that_ends_while_it_is_made():
    with tw.init(0, 1, tw.stores.MemoryStore()) as old:
        new, job = old.group([0]), Job("overtaken", old)

        def overtaken(comm, name):
            latest.return_value = new
            return comm

        with (
            mock.patch.object(lowlevel, "latest", return_value=old) as latest,
            mock.patch.object(lowlevel, "duplicate", overtaken),
        ):
            assert job.transfer_group() is new
        job.close()


def test_only_a_producer_has_a_thread_and_it_ends_with_the_communicator(actors):
    def threads(_=None):
        return sum(thread.name.startswith("tensorwire-ray") for thread in threading.enumerate())

    on_all(actors, lambda _: wait_until(lambda: not threads()))
    with elastic(actors):
        assert consume(actors[1], produce(actors[0], 1)) == 1
        assert on_all(actors, threads) == [1, 0, 0]
        on(actors[0], lambda: communicator().close())
        on(actors[0], wait_until, lambda: not threads())


def test_a_group_that_is_not_elastic_shrinks_and_takes_nobody_back(actors, phoenixes):
    with connect([phoenixes[1], *actors], timeout=DEADLINE):
        ref = produce(actors[1], 1)
        assert consume(actors[0], ref) == 1
        kill(phoenixes[1], actors[0])
        assert on_all(actors, regroup) == [(0, 3), (1, 3), (2, 3)]
        assert [consume(actors[0], one) for one in (ref, produce(actors[2], 2))] == [1, 2]
        with pytest.raises(tw.Error, match=r"restarted.*elastic=True"):
            on(phoenixes[1], communicator)
        assert keys_in_ray() == []


def test_closing_stops_a_newcomer_that_waits_in_vain(actors, phoenixes):
    members = [actors[0], phoenixes[0]]
    with elastic(members):
        kill(phoenixes[0], actors[0])
        assert on(actors[0], regroup, 0) == (0, 1)
        with pytest.raises(ValueError, match="already has a communicator named 'default'"):
            connect(phoenixes[:1])
        waiting = phoenixes[0].run.remote(regroup, 0)
    with pytest.raises(tw.Error, match="has closed the group"):
        get(waiting)
    with connect(members):
        assert on_all(members, regroup) == [(0, 2), (1, 2)]


def test_an_actor_that_restarts_while_its_group_closes_is_left_out(actors, phoenixes):
    with elastic([actors[0], phoenixes[1]]):
        kill(phoenixes[1], actors[0])
    with pytest.raises(tw.Error, match="is still open"):
        on(phoenixes[1], communicator)


def test_only_its_members_find_an_elastic_group(actors):
    with elastic(actors[:1]):
        assert on(actors[0], regroup, 0) == (0, 1)
        for actor, name in ((actors[1], "default"), (actors[0], "other")):
            with pytest.raises(tw.Error, match=f"no communicator named '{name}'"):
                on(actor, communicator, name)
    with pytest.raises(TypeError, match="elastic must be True or False"):
        connect(actors, elastic="yes")


def test_a_name_is_free_once_its_actors_have_closed_their_communicators(actors):
    with elastic(actors):
        on_all(actors, lambda _: communicator().close())
        first = on(actors[0], lambda: lowlevel.job_id(communicator()))
        with connect(actors):
            assert on(actors[0], lambda: lowlevel.job_id(communicator())) != first


def test_a_key_written_after_the_clearing_does_not_stay(cluster):
    drivers, members = RayStore("late"), RayStore("late", needs_invitation=True)
    drivers.invite()
    members.set("door-0", b"in time")
    drivers.clear()
    with pytest.raises(tw.Error, match="has closed the group"):
        members.set("door-1", b"too late")
    assert keys_in_ray() == []
