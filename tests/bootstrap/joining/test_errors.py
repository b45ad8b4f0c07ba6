"""A join that cannot succeed says why, on every rank."""

import os
import resource
import signal

import pytest
from support.children import DEADLINE, Child, free_port
from support.meshes import finish, join_and_greet, start

import tensorwire as tw
from tensorwire._bootstrap import joining, leader, member
from tensorwire.stores import MemoryStore


def errors_of(futures):
    errors = [future.exception(DEADLINE) for future in futures]
    assert all(isinstance(error, tw.Error) for error in errors), errors
    return [str(error) for error in errors]


@pytest.fixture(autouse=True)
def rank_0_waits_for_latecomers(monkeypatch):
    monkeypatch.setattr(leader, "_LINGER_S", DEADLINE)


@pytest.mark.slow
@pytest.mark.parametrize("impatient", [0, 1])
def test_missing_ranks_are_named_whoever_times_out_first(impatient):
    store = MemoryStore()
    patient = start(1 - impatient, 4, store)
    with pytest.raises(tw.TimeoutError, match=r"of 4 timed out .* missing ranks 2, 3$"):
        join_and_greet(impatient, 4, store, timeout=2)
    finish([patient, *(start(rank, 4, store) for rank in (impatient, 2, 3))])


@pytest.mark.parametrize("ranks", [(0, 1, 1), (0, 2, 2, 3), (0, 0)])
@pytest.mark.parametrize("kind", ["memory", "tcp"])
def test_a_duplicate_rank_is_named(ranks, kind):
    store = MemoryStore() if kind == "memory" else f"tcp://127.0.0.1:{free_port()}"
    futures = [start(rank, len(ranks), store) for rank in ranks]
    for text in errors_of(futures):
        assert f"duplicate rank {ranks[1]}" in text


def test_a_duplicate_that_comes_after_the_join_is_named():
    store = MemoryStore()
    finish([start(rank, 2, store) for rank in (0, 1)])
    with pytest.raises(tw.TimeoutError, match="duplicate rank 1"):
        join_and_greet(1, 2, store, timeout=2)


def test_sizes_that_disagree_are_named():
    store = MemoryStore()
    for text in errors_of([start(0, 2, store), start(1, 3, store)]):
        assert "rank 1 says the size is 3, but rank 0 says 2" in text


def test_protocol_versions_refuse_each_other():
    url, ours = f"tcp://127.0.0.1:{free_port()}", joining.PROTOCOL_VERSION

    def newer():
        joining.PROTOCOL_VERSION += 1
        join_and_greet(1, 2, url)

    child = Child(newer)
    words = f"rank 1 speaks protocol version {ours + 1} and rank 0 speaks version {ours}"
    try:
        for side in (lambda: join_and_greet(0, 2, url), child.result):
            with pytest.raises(tw.Error, match=words):
                side()
    finally:
        child.close()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_halfway_through_is_named(victim):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def rank():
        if int(os.environ["RANK"]) == victim:
            member.Member._connect = leader.Leader._hear_from_all = die
        join_and_greet(None, None, None)

    results = tw.spawn(rank, 4, keep_going=True, timeout=DEADLINE)
    del results[victim]
    assert [(type(error), error.rank) for error in results] == [(tw.PeerLostError, victim)] * 3


def test_a_low_descriptor_limit_is_explained():
    def rank():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        join_and_greet(0, 30, MemoryStore())

    with pytest.raises(tw.Error, match=r"size 30 needs .* the limit is 24.*ulimit -n"):
        tw.spawn(rank, 1, timeout=DEADLINE)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"rank": 2}, ValueError, "rank 2 is out of range for size 2"),
        ({"rank": -1}, ValueError, "rank must be at least 0"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 10**12}, tw.Error, "file descriptors"),
        ({"rank": "0"}, TypeError, "rank must be an integer, not str"),
        ({"rank": True}, TypeError, "rank must be an integer, not bool"),
        ({"size": 2.0}, TypeError, "size must be an integer, not float"),
        ({"rank": None}, ValueError, "pass rank= or set RANK"),
        ({"size": None}, ValueError, "pass size= or set WORLD_SIZE"),
        ({"store": None}, ValueError, "set TENSORWIRE_STORE"),
        ({"store": {}}, TypeError, "an object with set.* not dict"),
        ({"store": MemoryStore}, TypeError, "an object with set"),
        ({"name": 3}, TypeError, "name must be a str"),
        ({"name": "n" * 2000}, ValueError, "limit is 1024"),
        ({"transport": "rdma"}, ValueError, "'auto' or 'tcp'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        join_and_greet(**{"rank": 0, "size": 2, "store": MemoryStore()} | arguments)
