"""Tensors that pass between tasks marked with `tensor_transport="tensorwire"`."""

import os
import signal
import weakref

import psutil
import pytest
import ray
import torch
from ray.experimental import set_target_for_ref
from support.children import wait_until
from support.ray_actors import get, on, ship_by_value, start

import tensorwire as tw
from tensorwire.ray import communicator, connect

pytestmark = pytest.mark.interop

ship_by_value(__name__)


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    large = torch.randn(600, 500, generator=generator)
    tensors = [large, large.T[::2], large[0].bfloat16(), large[0, 0], large[:0], large[0] > 0]
    return {"tensors": tensors, "other": {seed, "objects go through Ray"}}


def is_batch(value, seed):
    expected = batch(seed)
    torch.testing.assert_close(value["tensors"], expected["tensors"], rtol=0, atol=0)
    return value["other"] == expected["other"]


def bytes_sent(peer):
    return communicator()._traffic()[0][peer]["bytes_sent"]


@pytest.mark.parametrize("consumer", [1, 2], ids=["same node", "other node"])
def test_tensors_travel_through_the_communicator(actors, group, consumer):
    ref = actors[0].produce.remote(batch, 1)
    assert on(actors[consumer], is_batch, ref, 1)
    assert on(actors[0], bytes_sent, consumer) > 600 * 500 * 4


def test_many_objects_cross_in_every_direction_at_once(actors, group):
    refs = [actors[seed % 3].produce.remote(batch, seed) for seed in range(12)]
    checks = [
        actors[(seed + step) % 3].run.remote(is_batch, ref, seed)
        for seed, ref in reversed([*enumerate(refs)])
        for step in (1, 2, 1)
    ]
    assert all(get(checks))


def test_transfers_do_not_meet_the_users_messages(actors, group):
    on(actors[1], lambda: communicator().send("mine", 0))
    assert on(actors[1], is_batch, actors[0].produce.remote(batch, 2), 2)
    assert on(actors[0], lambda: communicator().recv(tw.ANY, tw.ANY)) == "mine"
    assert on(actors[1], lambda: communicator().probe(tw.ANY, tw.ANY)) is None


def test_the_producer_and_the_driver_can_read_an_object_too(actors, group):
    ref = actors[0].produce.remote(batch, 3)
    assert on(actors[0], is_batch, ref, 3)
    assert is_batch(ray.get(ref, _use_object_store=True), 3)
    with pytest.raises(tw.Error, match="_use_object_store=True"):
        get(ref)
    assert on(actors[1], str, actors[0].produce.remote(int)) == "0"


def put(count):
    return [ray.put(torch.arange(count), _tensor_transport="tensorwire")]


def test_what_an_actor_puts_can_be_fetched_into_a_given_tensor(actors, group):
    def fetch(refs):
        out = torch.zeros(100_000, dtype=torch.int64)
        set_target_for_ref(refs[0], [out])
        return get(refs[0]) is out and out.equal(torch.arange(100_000))

    assert on(actors[1], fetch, on(actors[0], put, 100_000))


def test_a_get_can_time_out_and_be_repeated(actors, group):
    def fetch(refs, producer):
        assert get(refs[0]).tolist() == [0, 1, 2]  # Now Ray need not ask the owner where it is.
        os.kill(producer, signal.SIGSTOP)
        try:
            wait_until(lambda: is_stopped(producer))
            with pytest.raises(ray.exceptions.GetTimeoutError):
                ray.get(refs[0], timeout=0.5)
        finally:
            os.kill(producer, signal.SIGCONT)
        return get(refs[0]).tolist(), communicator()._unmatched()[1]

    def is_stopped(pid):
        threads = os.listdir(f"/proc/{pid}/task")
        return all(psutil.Process(int(one)).status() == psutil.STATUS_STOPPED for one in threads)

    assert on(actors[1], fetch, on(actors[0], put, 3), on(actors[0], os.getpid)) == ([0, 1, 2], 0)


def test_a_dropped_reference_frees_the_tensor(actors, group, tmp_path):
    def watched():
        tensor = torch.ones(1 << 20)
        weakref.finalize(tensor, (tmp_path / "freed").touch)
        return tensor

    ref = actors[0].produce.remote(watched)
    assert on(actors[1], lambda tensor: int(tensor.sum()), ref) == 1 << 20
    assert not (tmp_path / "freed").exists()
    del ref
    wait_until((tmp_path / "freed").exists)


def test_a_failed_transfer_says_why_and_kills_no_actor(actors):
    with connect(actors[:2]):
        with pytest.raises(ray.exceptions.RayTaskError, match=r"tensorwire\.ray\.connect\(\)"):
            on(actors[2], len, actors[0].produce.remote(torch.ones, 3))
        sparse = actors[0].produce.remote(lambda: torch.eye(3).to_sparse())
        with pytest.raises(ray.exceptions.RayTaskError, match=r"cannot send the object.*sparse"):
            on(actors[1], len, sparse)
        assert on(actors[1], len, actors[0].produce.remote(torch.ones, 3)) == 3
    assert on(actors[2], int) == 0


def test_a_communicator_that_the_producer_has_closed_is_passed_over(actors, group):
    with connect(actors[:2], "newer"):
        on(actors[0], lambda: communicator("newer").close())
        assert on(actors[1], is_batch, actors[0].produce.remote(batch, 6), 6)


def test_a_killed_producer_fails_only_its_own_objects(actors):
    victim = start("host1")
    with connect([victim, *actors]):
        ref = victim.produce.remote(batch, 4)
        assert on(actors[0], is_batch, ref, 4)
        ray.kill(victim)
        on(actors[0], lambda: wait_until(lambda: communicator().lost))
        with pytest.raises(ray.exceptions.RayTaskError, match="rank 0 was lost"):
            on(actors[0], is_batch, ref, 4)
        assert on(actors[0], is_batch, actors[2].produce.remote(batch, 5), 5)
