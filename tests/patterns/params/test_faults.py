"""Clients and servers that die or stall."""

import os
import signal

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, NO_BUDGET, PATHS, counter, ctrl_c_during, in_thread, ranks
from support.services import clients, key_on

import tensorwire as tw
from tensorwire import params

KEYS = [key_on(0, 2), key_on(1, 2)]


def zeros():
    return {"values": dict.fromkeys(KEYS, np.zeros(2**19))}


def before_send(client, number, action):
    """Run `action` just before the client's nth request from now."""
    send, count = client._calls._send, iter(range(1000))

    def sending(*arguments):
        if next(count) == number:
            action()
        send(*arguments)

    client._calls._send = sending


@clients(3, servers=2, killed=[4], paths=["shm", "tcp"])
def test_a_stalled_client_delays_only_join_and_a_dead_one_nothing(comm, client):
    if comm.rank == 3:
        client.join()
    elif comm.rank == 2:
        with comm.side.stopped(4):
            assert client.store_many(dict.fromkeys(KEYS, 1)) == 2

            def names_only_rank_4():
                with pytest.raises(tw.TimeoutError, match=r"join\(\), waiting for rank") as caught:
                    client.join(timeout=BRIEF)
                return "waiting for rank 4." in str(caught.value)

            wait_until(names_only_rank_4)
            ctrl_c_during(lambda: client.barrier())
            assert client.get_many() == dict.fromkeys(KEYS, 1)
        joining = in_thread(client.join)
        comm.side.kill(4)
        joining.result()


@clients(2, servers=2, make=zeros, paths=["shm", "tcp"])
def test_a_reader_sees_whole_updates_across_servers(comm, client):
    if comm.rank == 2:
        for _ in range(30):
            client.store_many(dict.fromkeys(KEYS, np.ones(2**19)), "accumulate")
    else:
        seen = 0
        while seen < 30:
            both = np.concatenate([*client.get_many(KEYS).values()])
            assert seen <= both.min() == both.max()
            seen = both.max()


@clients(2, make=lambda: {"values": {"w": np.zeros(2**21)}}, env=NO_BUDGET, paths=PATHS)
def test_a_client_that_stalls_before_reading_gets_the_value_as_it_was(comm, client):
    if comm.rank == 1:
        receive = client._calls._receive

        def late(*arguments):
            wait_until(lambda: comm._unmatched()[1])
            comm.side.tell(2)
            comm.side.hear(2)
            return receive(*arguments)

        client._calls._receive = late
        assert not client.get("w").any()
    else:
        comm.side.hear(1)
        with comm.side.stopped(1):
            client.push_rows("w", [0], np.ones(1))
            assert client.add("w", np.ones(2**21)).sum() == 2**21 + 1
        comm.side.tell(1)


@pytest.mark.parametrize("sent", range(4))
@ranks(4, killed=[2], paths=["shm", "tcp"])
def test_a_client_that_dies_during_an_update_changes_everything_or_nothing(comm, sent):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if comm.rank < 2:
        return params.Server(comm, servers=[0, 1], **zeros()).serve()
    client = params.Client(comm, [0, 1])
    if comm.rank == 2:
        comm.side.hear(3)
        before_send(client, sent, die)
        before_send(client, 2, lambda: setattr(client._calls, "_receive", die))
        client.store_many(dict.fromkeys(KEYS, np.ones(2**19)), "accumulate")
    comm.side.tell(2)
    client.barrier()
    assert [value.mean() for value in client.get_many().values()] == [sent == 3] * 2
    assert client.store_many(dict.fromkeys(KEYS, "another shape")) == 2
    client.join()


@clients(2, servers=2, make=zeros)
def test_a_client_that_stalls_before_its_commit_holds_up_nobody(comm, client):
    ones = dict.fromkeys(KEYS, np.ones(2**19))
    if comm.rank == 2:
        before_send(client, 2, lambda: (comm.side.tell(3), comm.side.hear(3)))
        client.store_many(ones, "accumulate")
        assert [value.mean() for value in client.get_many().values()] == [2, 2]
    else:
        comm.side.hear(2)
        client.store_many(ones, "accumulate")
        assert [value.mean() for value in client.get_many().values()] == [1, 1]
        with pytest.raises(ValueError, match="rank 2 is just writing"):
            client.store(KEYS[1], np.ones(3))
        comm.side.tell(2)


@clients(1, servers=2, make=lambda: {"values": dict(zip(KEYS, "ab", strict=True))})
def test_a_late_reply_from_a_stalled_server_is_not_mistaken_for_the_next(comm, client):
    with comm.side.stopped(1):
        with pytest.raises(tw.TimeoutError, match="server at rank 1"):
            client.get(KEYS[1], timeout=BRIEF)
        with pytest.raises(tw.TimeoutError, match="server at rank"):
            client.store_many(dict.fromkeys(KEYS, np.ones(2)), timeout=BRIEF)
        ctrl_c_during(lambda: client.get(KEYS[1]))
        assert client.get(KEYS[0]) == "a"
    assert client.swap(KEYS[1], "c") == "b" and client.get(KEYS[1]) == "c"
    wait_until(lambda: comm._unmatched()[1] == 0)


@pytest.mark.parametrize("dead", [0, 1])
@ranks(3, killed=[0], paths=["shm", "tcp"])
def test_the_keys_of_the_other_servers_outlive_a_dead_one(comm, dead):
    group = comm.group([dead, 1 - dead, 2])
    if comm.rank < 2:
        return params.Server(group, servers=[0, 1], **zeros()).serve()
    with params.Client(group, [0, 1]) as client:
        client.keys()
        comm.side.kill(0)
        for call in (
            lambda: client.get(KEYS[dead]),
            lambda: client.store_many(dict.fromkeys(KEYS, np.ones(2**19))),
        ):
            with pytest.raises(tw.PeerLostError, match=f"server at rank {dead}") as caught:
                call()
            assert caught.value.rank == dead
        assert not client.get(KEYS[1 - dead]).any()


@ranks(3, paths=["shm"])
def test_a_dropped_client_counts_as_gone_and_the_service_meets_no_plain_messages(comm):
    if comm.rank == 0:
        server = params.Server(comm)
        server.serve()
        assert server.values == {"count": 2}
        assert [comm.recv(rank) for rank in (1, 2)] == ["plain"] * 2
        with pytest.raises(tw.ClosedError):
            server.serve()
    else:
        comm.send("plain", 0)
        params.Client(comm).add("count")
        assert counter(comm, "messages_received", 0) == 1
