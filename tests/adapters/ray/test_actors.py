"""`tensorwire.ray.connect` on a real cluster of two nodes."""

import asyncio
import os

import numpy as np
import pytest
import ray
from support.children import wait_until
from support.ray_actors import get, keys_in_ray, on, on_all, ship_by_value, start

import tensorwire as tw
from tensorwire.ray import communicator, connect

pytestmark = pytest.mark.interop

ship_by_value(__name__)


def total(rank, name="default"):
    comm = communicator(name)
    return comm.rank, int(comm.all_reduce(np.array(comm.rank + 1)))


def test_actors_share_memory_on_a_node_and_use_tcp_between_nodes(actors, group):
    def pass_round(rank):
        comm = communicator()
        value = {"from": rank, "data": np.full(1 << 20, rank, np.float32)}
        arrived = comm.sendrecv(value, (rank + 1) % 3, (rank - 1) % 3)
        assert np.array_equal(arrived["data"], np.full(1 << 20, arrived["from"]))
        return arrived["from"], [comm.transport(peer) for peer in range(3)]

    assert on_all(actors, pass_round) == [
        (2, ["self", "shm", "tcp"]),
        (0, ["shm", "self", "tcp"]),
        (1, ["tcp", "tcp", "self"]),
    ]
    assert keys_in_ray() == []


def test_ranks_follow_the_list_and_names_keep_groups_apart(actors, group):
    pair = [actors[2], actors[0]]
    with connect(pair, "a/pair \N{SNOWMAN}"), connect(iter(actors[1:2]), "alone"):
        assert on_all(pair, total, "a/pair \N{SNOWMAN}") == [(0, 3), (1, 3)]
        assert on(actors[1], total, 0, "alone") == (0, 1)
    assert on_all(actors, total) == [(0, 6), (1, 6), (2, 6)]
    with pytest.raises(tw.Error, match=r"no communicator named 'alone' \(it has \['default'\]\)"):
        on(actors[1], total, 0, "alone")


def test_a_name_in_use_is_refused_and_its_group_goes_on(actors):
    with connect(actors[:2]):
        with pytest.raises(ValueError, match="rank 1 already has a communicator named 'default'"):
            connect([actors[2], actors[0]])
        assert on_all(actors[:2], total) == [(0, 3), (1, 3)]
    with connect(actors):
        assert on_all(actors, total) == [(0, 6), (1, 6), (2, 6)]


def test_bad_arguments_are_refused(actors):
    with pytest.raises(ValueError, match="at least one"):
        connect([])
    with pytest.raises(ValueError, match="twice"):
        connect([actors[0], actors[1], actors[0]])
    with pytest.raises(TypeError, match="actor handles, not int"):
        connect([actors[0], 1])
    with pytest.raises(TypeError, match="name"):
        connect(actors, 5)
    with pytest.raises(ValueError, match="timeout"):
        connect(actors, timeout=-1)
    with pytest.raises(tw.Error, match="call this in an actor"):
        communicator()


def test_an_actor_may_connect_others_but_not_itself(actors):
    def direct(others):
        with connect(others):
            return on_all(others, total)

    assert on(actors[0], direct, actors[1:]) == [(0, 3), (1, 3)]
    with pytest.raises(ValueError, match="cannot connect itself"):
        on(actors[0], direct, actors)


def test_a_busy_actor_is_named_and_all_can_connect_afterwards(actors, tmp_path):
    busy = actors[1].run.remote(lambda: wait_until((tmp_path / "go").exists))
    with pytest.raises(tw.TimeoutError, match=r"missing rank 1|ranks \[.*1"):
        connect(actors, timeout=1)
    (tmp_path / "go").touch()
    get(busy)
    with connect(actors):
        assert on_all(actors, total) == [(0, 6), (1, 6), (2, 6)]
    assert keys_in_ray() == []


def test_an_async_actor_awaits_requests(actors):
    @ray.remote(num_cpus=0)
    class Waiter:
        async def receive(self, tag):
            return await communicator().irecv(0, tag)

        async def is_responsive(self):
            await asyncio.sleep(0)
            return True

    waiter = start("host1", Waiter)
    with connect([actors[0], waiter]):
        waiting = [waiter.receive.remote(tag) for tag in (1, 2)]
        assert get(waiter.is_responsive.remote())
        on(actors[0], lambda: [communicator().send(f"tag {tag}", 1, tag) for tag in (2, 1)])
        assert get(waiting) == ["tag 1", "tag 2"]


def test_a_killed_actor_is_named_and_the_others_go_on(actors):
    def lose(rank):
        with pytest.raises(tw.PeerLostError) as caught:
            communicator().recv(3)
        return caught.value.rank, int(communicator().group(range(3)).all_reduce(np.array(1)))

    victim = start("host1")
    with connect([*actors, victim]):
        waiting = [actor.run.remote(lose, rank) for rank, actor in enumerate(actors)]
        ray.kill(victim)
        assert get(waiting) == [(3, 3)] * 3
        with pytest.raises(tw.PeerLostError) as caught:
            on(actors[0], lambda: communicator().send(1, 3))
        assert caught.value.cause.rank == 3

    with pytest.raises(tw.PeerLostError, match="actor of rank 1 is dead") as caught:
        connect([actors[0], victim, actors[2]], timeout=None)
    assert caught.value.rank == 1
    with connect(actors):
        assert on_all(actors, total) == [(0, 6), (1, 6), (2, 6)]
    assert keys_in_ray() == []


def test_a_restarted_actor_can_be_connected_again(actors):
    pair = [actors[0], start("host0", max_restarts=1)]
    with connect(pair):
        with pytest.raises(ray.exceptions.RayActorError):
            on(pair[1], os._exit, 1)
        with pytest.raises(tw.PeerLostError):
            on(pair[0], total, 0)
    with connect(pair):
        assert on_all(pair, total) == [(0, 3), (1, 3)]
