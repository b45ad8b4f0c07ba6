"""Publishers and subscribers that close, fail, stop or die, and calls that are cut short."""

import contextlib
import gc

import numpy as np
import pytest
from patterns.shortage import TOO_LARGE, short_of_memory
from support.children import DEADLINE, wait_until
from support.footprint import heap_in_use
from support.interrupts import every_interrupt
from support.ranks import BRIEF, KIB, MIB, ctrl_c_during, in_thread, ranks, until_pending
from support.stars import connect, listen, star
from support.versions import TWO_PATHS, both_sizes, number_of, version

import tensorwire as tw


def subscribed(comm, src=0):
    """The publisher has heard of it."""
    subscriber = tw.Subscriber(comm, src)
    wait_until(lambda: subscriber._subscription.news().is_answered)
    return subscriber


def check_ended(weights):
    for _ in range(2):
        with pytest.raises(tw.ClosedError, match="closed the publisher") as caught:
            weights.recv()
        assert isinstance(caught.value, EOFError) and not weights.poll()
    with pytest.raises(EOFError):
        weights.poll(timeout=1)


@pytest.mark.parametrize("ending", ["close", "raise", "drop", "exit"])
@both_sizes
@ranks(2, paths=TWO_PATHS, joins=False)
def test_the_last_version_outlives_its_publishers_communicator(side, nbytes, ending):
    with side.join() as comm:
        if side.rank == 0:
            side.hear(1)
            weights = tw.Publisher(comm)
            weights.publish(version(1, nbytes))
            weights.publish(version(2, nbytes))
            if ending == "drop":
                del weights
            elif ending != "exit":
                with contextlib.suppress(KeyError), weights:
                    if ending == "raise":
                        raise KeyError("oops")
                with pytest.raises(tw.ClosedError, match="publisher on rank 0> is closed"):
                    weights.publish(0)
            comm.close()
            return side.tell(1)
        weights = subscribed(comm)
        side.tell(0)
        side.hear(0)
        assert weights.poll() and number_of(weights.recv()) == 2
        if ending == "close":
            return check_ended(weights)
        text = {"raise": "KeyError.'oops'", "drop": "dropped it", "exit": "without closing it"}
        with pytest.raises(tw.PeerLostError, match=text[ending]) as caught:
            list(weights)
        assert caught.value.rank == 0


@ranks(2, paths=TWO_PATHS)
def test_the_last_version_outlives_a_group_that_is_dropped(comm):
    if comm.rank == 0:
        comm.recv(1)
        with comm.side.stopped(1):
            with tw.Publisher(comm.group([1, 0])) as weights:
                weights.publish(version(1))
            del weights
    else:
        weights = subscribed(comm.group([1, 0]), 1)
        comm.send(None, 0)
        assert [number_of(value) for value in weights] == [1]


@ranks(1, paths=["shm"])
def test_a_later_publisher_starts_afresh(comm):
    with tw.Publisher(comm) as first:
        old = tw.Subscriber(comm, 0)
        first.publish("a")
        first.publish("b")
    between = tw.Subscriber(comm, 0)
    check_ended(between)
    with tw.Publisher(comm) as second:
        assert second.publish("c") == 1
        assert between.recv() == tw.Subscriber(comm, 0).recv() == "c"
        assert list(old) == ["b"]


@pytest.mark.parametrize("closes", ["subscriber", "group"])
@ranks(1, paths=["shm"])
def test_closing_ends_a_call_that_waits(comm, closes):
    group = comm.group([0])
    weights, publisher = tw.Subscriber(group, 0), tw.Publisher(group)
    waiting = in_thread(weights.recv)
    until_pending(comm, 1)
    (weights if closes == "subscriber" else group).close()
    for call in (waiting.result, weights.poll, weights.recv):
        with pytest.raises(tw.ClosedError, match="is closed") as caught:
            call()
        assert not isinstance(caught.value, EOFError) and weights.closed
    group.close()
    for call in (lambda: publisher.publish(1), lambda: tw.Publisher(group)):
        with pytest.raises(tw.ClosedError, match="its communicator"):
            call()
    with pytest.raises(tw.ClosedError, match="its communicator"):
        tw.Subscriber(group, 0)


@ranks(2, paths=TWO_PATHS, killed=(0,))
def test_what_was_received_outlives_a_publisher_that_is_killed(comm):
    if comm.rank == 0:
        weights = tw.Publisher(comm)
        weights.publish(version(1))
        comm.recv(1)
        weights.publish(version(2))
        comm.send(None, 1)
        return comm.side.has_word(1, DEADLINE)
    weights, out = tw.Subscriber(comm, 0), version(0)
    first = weights.recv()
    comm.sendrecv(None, 0, 0)
    comm.side.kill(0)
    for one in (weights, tw.Subscriber(comm, 0)):
        with pytest.raises(tw.PeerLostError, match="rank 0 was lost"):
            one.recv_into(out)
        assert not one.poll()
    assert (number_of(first), number_of(out), weights.version) == (1, 0, 1)


@pytest.mark.parametrize("then", ["goes on", "dies"])
@ranks(2, paths=["tcp"], killed=(0,))
def test_a_transfer_that_is_cut_short_writes_nothing(comm, then):
    nbytes = 64 * MIB  # More than the sockets hold.
    if comm.rank == 0:
        weights = tw.Publisher(comm)
        weights.publish(version(1, nbytes))
        comm.recv(1)
        weights.publish(version(2, nbytes))
        comm.send(None, 1)
        return comm.side.has_word(1, DEADLINE)
    out = version(0, nbytes)
    while True:
        weights = tw.Subscriber(comm, 0)
        ends = weights._subscription
        assert weights.poll(timeout=DEADLINE)
        ends.ask()
        while not (news := ends.news()).arrived_bytes and not news.landed:
            pass
        with comm.side.stopped(0):
            try:
                weights.recv_into(out, timeout=BRIEF)
                out = version(0, nbytes)  # It was stopped too late.
                continue
            except tw.TimeoutError as error:
                assert "to deliver" in str(error)
            ctrl_c_during(lambda: weights.recv_into(out))  # noqa: B023
            if then == "dies":
                comm.side.kill(0)
                with pytest.raises(tw.PeerLostError):
                    weights.recv_into(out)
            break
    assert number_of(out) == weights.version == 0
    if then == "goes on":
        comm.sendrecv(None, 0, 0)
        weights.recv_into(out)
        assert number_of(out) == weights.version == 2
        comm.side.kill(0)


@ranks(2, paths=TWO_PATHS)
def test_a_stopped_publisher_holds_up_no_call_for_long(comm):
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            weights.publish(version(1))
            comm.barrier()
            comm.recv(1)
            weights.publish(version(2))
            comm.barrier()
        return
    early = subscribed(comm)
    comm.barrier()
    with comm.side.stopped(0):
        late = tw.Subscriber(comm, 0)
        assert early.poll() and not late.poll()
        with pytest.raises(tw.TimeoutError, match="has not answered"):
            late.recv(timeout=0)
        with pytest.raises(tw.TimeoutError, match="to deliver"):
            early.recv(timeout=0)
    comm.send(None, 0)
    comm.barrier()
    assert number_of(early.recv()) == number_of(late.recv()) == 2


@ranks(4, paths=TWO_PATHS, killed=(2,))
def test_stopped_and_dead_subscribers_cost_the_others_nothing(comm):
    if comm.rank > 0:
        weights = subscribed(comm)
        comm.send(None, 0)
        if comm.rank != 2:
            assert [number_of(value) for value in weights][-1] == 30_001
            comm.send(None, 0)
        return comm.rank == 2 and weights.recv()
    for peer in (1, 2, 3):
        comm.recv(peer)
    comm.side.kill(2)
    with comm.side.stopped(1):
        with tw.Publisher(comm) as weights:
            weights.publish(version(1, KIB))
            before, value = heap_in_use(), version(1, KIB)
            for _ in range(29_999):
                weights.publish(value)
            assert heap_in_use() < before + 256 * KIB
            weights.publish(version(30_001))
        comm.recv(3)
    comm.recv(1)


@pytest.mark.slow
@ranks(2, paths=TWO_PATHS, joins=False)
def test_a_stopped_subscriber_does_not_hold_up_the_exit(side):
    with side.join(timeout=None) as comm:
        if side.rank == 0:
            side.hear(1)
            with side.stopped(1):
                with tw.Publisher(comm) as weights:
                    weights.publish(version(1))
                comm.close()
            return
        weights = subscribed(comm)
        side.tell(0)
        if side.over_tcp:
            with pytest.raises(tw.PeerLostError, match="before its last version had arrived"):
                weights.recv()
        else:
            assert [number_of(value) for value in weights] == [1]


@ranks(3, paths=TWO_PATHS, killed=(2,))
def test_a_regroup_closes_both_ends(comm):
    if comm.rank == 2:
        return comm.side.meet()
    weights = tw.Publisher(comm) if comm.rank == 0 else subscribed(comm)
    waiting = in_thread(weights.recv) if comm.rank == 1 else None
    comm.side.meet()
    if comm.rank == 0:
        comm.side.kill(2)
    wait_until(lambda: comm.lost)
    new = comm.regroup()
    with pytest.raises(tw.ClosedError, match="regroup"):
        weights.publish(1) if comm.rank == 0 else weights.recv()
    if comm.rank == 0:
        with tw.Publisher(new) as weights:
            weights.publish("anew")
            new.barrier()
    else:
        assert isinstance(waiting.exception(), tw.ClosedError | tw.PeerLostError)
        assert tw.Subscriber(new, 0).recv() == "anew"
        new.barrier()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@both_sizes
@ranks(1, paths=["shm"])
def test_an_interrupted_call_has_had_no_effect(comm, nbytes, error):
    publisher, weights, out = tw.Publisher(comm), tw.Subscriber(comm, 0), version(0, nbytes)
    published = 0
    for interrupt in every_interrupt(error=error):
        with interrupt:
            published = publisher.publish(out)
        assert publisher.version == published
    for fills in (False, True):
        for interrupt in every_interrupt(error=error):
            number, got = publisher.publish(version(publisher.version + 1, nbytes)), None
            with interrupt:
                got = weights.recv_into(out) if fills else weights.recv()
            if got is None:
                assert weights.version < number
                got = weights.recv_into(out) if fills else weights.recv()
            assert number_of(out if fills else got) == weights.version == number
    assert comm.stats()["pending"] == 0


@ranks(2, paths=TWO_PATHS)
def test_a_shortage_of_memory_loses_nothing(comm):
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            value = np.ones(TOO_LARGE, "u1")
            with short_of_memory(), pytest.raises(MemoryError):
                weights.publish(value)
            assert weights.publish(value) == 1
            comm.recv(1)
        return comm.send(None, 1)
    weights = tw.Subscriber(comm, 0)
    with short_of_memory():
        with pytest.raises(MemoryError, match="can still be received"):
            weights.recv()
        comm.sendrecv(None, 0, 0)
    assert weights.recv().all()
    check_ended(weights)


@star(3, paths=("shm", "tcp", "tls"), limits={"max_message_bytes": 4 * MIB})
def test_a_server_and_its_clients_publish_to_each_other(comm):
    with tw.Publisher(comm) as own:
        own.publish(version(comm.rank))
        if comm.rank > 0:
            with pytest.raises(ValueError, match="max_message_bytes"):
                own.publish(version(0, 8 * MIB))
        if comm.rank == 2:
            with pytest.raises(ValueError, match="only to its server"):
                tw.Subscriber(comm, 1)
        for src in (1, 2) if comm.rank == 0 else (0,):
            assert number_of(tw.Subscriber(comm, src).recv()) == src
        comm.side.meet()


@pytest.mark.slow
@ranks(1, paths=TWO_PATHS, joins=False)
def test_a_server_keeps_nothing_of_past_subscribers(side):
    def come_and_go(count):
        for _ in range(count):
            client = connect(server)
            subscribers = [tw.Subscriber(client, 0, name) for name in ["", *"abcdefghij" * 5]]
            assert number_of(subscribers[0].recv()) == 1
            client.abort()
        wait_until(lambda: not server.peers)
        gc.collect()
        return heap_in_use()

    with listen() as server, tw.Publisher(server) as weights:
        weights.publish(version(1, 128 * KIB))
        before = come_and_go(280)  # It remembers the last 256 clients.
        assert come_and_go(100) < before + 300 * KIB
