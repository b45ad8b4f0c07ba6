"""`regroup` in a job that only loses ranks."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest
from support.children import wait_until
from support.interrupts import every_interrupt
from support.ranks import (
    BRIEF,
    LARGE,
    NO_BUDGET,
    SMALL,
    ctrl_c_during,
    in_thread,
    is_pattern,
    pattern,
    ranks,
)
from support.status import report_of, until_blocked

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire._comm.regroup.agreement import Agreement

SHM = ("shm",)
BOTH = ("shm", "tcp")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lose(comm, victim):
    """The victim dies, and the others know it."""
    comm.side.meet()
    if comm.rank == victim:
        die()
    wait_until(lambda: victim in comm.lost)


def check_works(comm, previous):
    assert comm.previous_ranks == tuple(previous) and comm.size == len(previous)
    assert not comm.lost and not comm.closed and comm.hosts == (0,) * comm.size
    for count in 1, 100_000:
        total = comm.all_reduce(np.full(count, comm.rank + 1.0))
        assert (total == sum(range(comm.size + 1))).all()
    assert comm.sendrecv(comm.rank, (comm.rank + 1) % comm.size, tw.ANY) == (
        (comm.rank - 1) % comm.size
    )
    assert comm.group(range(comm.size)[::-1]).all_gather(comm.rank) == [*range(comm.size)][::-1]
    assert comm.regroup() is comm


@ranks(3)
def test_with_nothing_to_do_it_returns_the_communicator_itself(comm):
    pending = comm.irecv(tw.ANY)
    for number in range(200):
        assert comm.regroup(np.int64(3) if number % 2 else 3) is comm
    assert comm.previous_ranks == (None,) * 3
    comm.send("still open", (comm.rank + 1) % 3)
    assert pending.wait() == "still open"


@ranks(1, paths=SHM)
def test_what_it_refuses(comm):
    for bad, error in [(0, ValueError), (-1, ValueError), (1.5, TypeError), (None, TypeError)]:
        with pytest.raises(error, match="min_size"):
            comm.regroup(bad)
    with pytest.raises(ValueError, match="timeout"):
        comm.regroup(timeout=-1)
    with pytest.raises(tw.Error, match="a group has no regroup"):
        comm.group([0]).regroup()
    with (
        tw.listen("tcp://127.0.0.1:0") as server,
        pytest.raises(tw.Error, match="a server needs no"),
    ):
        server.regroup()
    assert comm.regroup() is comm
    comm.close()
    with pytest.raises(tw.ClosedError, match="is closed"):
        comm.regroup()


@ranks(4, killed=(0, 2))
def test_it_drops_the_dead_though_nobody_has_noticed(comm):
    first = comm.rank
    for victim, previous in [(2, (0, 1, 3)), (0, (1, 2))]:
        assert comm.regroup() is comm
        comm.barrier()
        if first == victim:
            comm.close() if victim else die()
            return die()
        comm = comm.regroup()
        check_works(comm, previous)
        comm.barrier()
    assert comm.rank == [1, 3].index(first)


@ranks(3, killed=(1,))
def test_the_old_communicator_keeps_what_was_sent_and_takes_nothing_more(comm):
    group = comm.group(range(3))
    waiting = comm.irecv(comm.rank, 9)
    if comm.rank == 1:
        comm.send("last words", 0)
    lose(comm, 1)
    if comm.rank == 2:
        for one in comm, group:
            one.send(pattern(SMALL), 0)
            one.send(pattern(LARGE), 0)
    new = comm.regroup()
    new.send("new", 1 - new.rank)
    if comm.rank == 0:
        assert comm.recv(1) == "last words"
        for one in comm, group:
            assert one.probe().nbytes == SMALL and is_pattern(one.recv(), SMALL)
            one.recv_into(out := np.zeros(LARGE, np.uint8), 2)
            assert is_pattern(out, LARGE) and one.probe() is None
    with pytest.raises(tw.PeerLostError):
        comm.recv(1)
    other = 2 - comm.rank
    for one in comm, group:
        assert one.closed
        calls = [one.barrier, one.recv, waiting.wait]
        for call in [
            *calls,
            lambda one=one: one.send(1, other),
            lambda one=one: one.group([one.rank]),
        ]:
            with pytest.raises(tw.ClosedError, match=r"regroup\(\) has replaced"):
                call()
    assert comm.regroup() is new
    comm.close()
    assert new.recv() == "new"
    check_works(new, (0, 2))
    with pytest.raises(tw.ClosedError):
        comm.regroup()


@ranks(3, killed=(2,), env=NO_BUDGET)
def test_a_send_that_waits_for_its_receive_goes_on(comm):
    group = comm.group(range(3))
    if comm.rank == 0:
        taken, left = comm.isend(pattern(LARGE), 1), group.isend(pattern(LARGE), 1)
        regrouping = in_thread(comm.regroup, 2)
        comm.side.kill(2)
        comm.side.tell(1)
        regrouping.result()
        assert taken.wait() is None
        with pytest.raises(tw.PeerLostError):
            left.wait()
    elif comm.rank == 1:
        comm.side.hear(0)
        comm.regroup()
        assert is_pattern(comm.recv(0), LARGE) and comm.lost == {2}
        del group


@pytest.mark.parametrize("wait", ["recv", "any", "collective", "loan", "send"])
@ranks(3, killed=(2,), env=NO_BUDGET, paths=BOTH)
def test_nobody_waits_for_a_rank_that_regroups_after_a_loss(comm, wait):
    shared = tw.empty(1 << 15, np.float32)
    pair = comm.group([0, 1]) if comm.rank < 2 else None
    for _ in range(3 if pair else 0):  # Its readers then know its pages.
        pair.broadcast_into(shared, 1)
    lose(comm, 2)
    if comm.rank == 1:
        with pytest.raises(tw.PeerLostError) as raised:
            if wait in ("recv", "any"):
                comm.recv(0 if wait == "recv" else tw.ANY)
            elif wait == "collective":
                comm.group([1, 0]).all_reduce(np.ones(3))
            while wait == "loan":
                pair.broadcast_into(shared, 1)
            comm.send(pattern(LARGE), 0)
        assert raised.value.rank == {"collective": 1, "loan": 0}.get(wait, 2)
    check_works(comm.regroup(), (0, 1))


@pytest.mark.parametrize("where", ["job", "group"])
@ranks(3, paths=BOTH)
def test_it_mends_a_job_whose_collective_has_failed(comm, where):
    if comm.rank == 0:
        with pytest.raises(tw.TimeoutError):
            (comm if where == "job" else comm.group([0, 1])).barrier(timeout=BRIEF)
    comm.side.meet()
    new = comm.regroup()
    assert new is not comm
    check_works(new, (0, 1, 2))


@ranks(2, paths=BOTH)
def test_another_collective_in_its_place_is_a_mismatch(comm):
    if comm.rank == 1:
        with pytest.raises(tw.MismatchError, match=r"called regroup\(\)"):
            comm.barrier()
    check_works(comm.regroup(), (0, 1))


@ranks(4, killed=(3,), paths=BOTH)
def test_too_few_raise_on_all_and_can_try_again(comm):
    lose(comm, 3)
    for _ in range(2):
        with pytest.raises(
            tw.Error, match="min_size=4 ranks, and has only ranks 0, 1, 2 of 4"
        ) as raised:
            comm.regroup(4 if comm.rank == 1 else 1)
        assert not isinstance(raised.value, tw.PeerLostError)
        assert comm.sendrecv("alive", (comm.rank + 1) % 3, (comm.rank - 1) % 3) == "alive"
    check_works(comm.regroup(min_size=3), (0, 1, 2))


@pytest.mark.parametrize("after_a_loss", [False, True])
@pytest.mark.parametrize("end", ["timeout", "ctrl-c"])
@ranks(3, paths=BOTH)
def test_a_call_that_gave_up_is_taken_up_by_the_next(comm, end, after_a_loss):
    if after_a_loss and comm.rank == 2:
        return comm.close()
    wait_until(lambda: len(comm.lost) == after_a_loss)
    if comm.rank == 0:
        for _ in range(2):
            if end == "ctrl-c":
                ctrl_c_during(lambda: comm.regroup())
                continue
            with pytest.raises(
                tw.TimeoutError, match=r"regroup\(\): (it waits for ranks? [12]|a rank is)"
            ):
                comm.regroup(timeout=BRIEF)
        for peer in range(1, 3 - after_a_loss):
            comm.side.tell(peer)
    else:
        comm.side.hear(0)
    if comm.rank == 0:  # The others need nothing more of this rank.
        comm.side.hear(1)
    new = comm.regroup()
    if comm.rank == 1:
        comm.side.tell(0)
    assert (new is comm) != after_a_loss
    check_works(new, (0, 1) if after_a_loss else (None,) * 3)


@ranks(3, paths=BOTH)
def test_polling_with_timeouts_breaks_nothing(comm):
    for number in range(300):
        new = None
        while new is None:
            with contextlib.suppress(tw.TimeoutError):
                new = comm.regroup(timeout=number % 5 * 1e-5 if comm.rank == 0 else None)
        assert new is comm and comm.all_reduce(np.ones(1)) == 3


@ranks(3, killed=(2,), env=NO_BUDGET, paths=BOTH)
def test_isends_to_a_rank_that_is_full_and_regroups_keep_their_order(comm):
    sizes = [SMALL, LARGE, SMALL]
    lose(comm, 2)
    if comm.rank == 0:
        with pytest.raises(tw.PeerLostError):
            comm.send(pattern(LARGE), 1, 5)
        sends = [comm.isend(pattern(nbytes), 1) for nbytes in sizes]
    comm.regroup()
    if comm.rank == 0:
        tw.wait_all(sends)
    else:
        assert [len(comm.recv(0)) for _ in sizes] == sizes


@ranks(2, paths=BOTH)
def test_closing_ends_a_call_on_another_thread(comm):
    if comm.rank == 0:
        regrouping = in_thread(comm.regroup, 3)
        wait_until(comm._absentees)
        comm.abort()
        with pytest.raises(tw.ClosedError):
            regrouping.result()
    else:
        wait_until(lambda: comm.lost)
        check_works(comm.regroup(), (1,))


@pytest.mark.parametrize("end", ["with", "abort", "close"])
@ranks(3, killed=(2,), joins=False, paths=SHM)
def test_the_job_ends_with_the_first_communicators_block_or_the_last_ones_close(side, end):
    with side.join() as first:
        lose(first, 2)
        comm = first.regroup()
        if side.rank == 0:
            comm.send(pattern(SMALL), 1)
            {"with": int, "abort": first.abort, "close": comm.close}[end]()
            assert comm.closed == (end != "with")
        else:
            wait_until(lambda: comm.lost)
            assert is_pattern(comm.recv(0), SMALL)
    assert comm.closed


@ranks(3)
def test_of_two_that_lose_each_other_the_younger_goes(comm):
    if comm.rank == 1:
        lowlevel.cut_off(comm, 0, "a test")
        with pytest.raises(tw.Error, match="went on without rank 1") as raised:
            comm.regroup()
        assert comm.closed and not isinstance(raised.value, tw.PeerLostError)
    else:
        check_works(comm.regroup(), (0, 2))


@pytest.mark.slow
@pytest.mark.parametrize("effects", range(7))
@ranks(5, killed=(0, 4), paths=BOTH)
def test_all_agree_though_the_leader_dies_at_any_step(comm, effects):
    step, done = Agreement.step, []

    def mortal_step(*args):
        for effect in step(*args):
            if len(done) == effects:
                die()
            done.append(effect)
            yield effect
        if args[0].outcome:
            die()

    if comm.rank == 0:
        Agreement.step = mortal_step
    lose(comm, 4)
    new = comm.regroup()
    for peer in {1, 2, 3} - {comm.rank}:
        comm.side.tell(peer, new.previous_ranks)
    assert all(comm.side.hear(peer) == new.previous_ranks for peer in {1, 2, 3} - {comm.rank})
    assert new.previous_ranks == ((0, 1, 2, 3) if effects else (1, 2, 3))
    if effects:
        with pytest.raises(tw.PeerLostError):
            new.barrier()
        check_works(new.regroup(), (1, 2, 3))


@pytest.mark.parametrize(("count", "closes"), [(2, True), (2, False), (64, False), (70, True)])
@ranks(3, killed=(2,), paths=BOTH)
def test_a_channel_gives_what_was_sent_and_ends_only_if_it_was_closed(comm, count, closes):
    channel = tw.Channel(comm, 1 - comm.rank, depth=count) if comm.rank < 2 else None
    if comm.rank == 0:
        for number in range(count):
            channel.send(number)
        if closes:
            channel.close()
    lose(comm, 2)
    comm.regroup()
    if comm.rank == 0:
        with pytest.raises(tw.ClosedError):
            channel.send("more")
        return
    assert [channel.recv() for _ in range(count)] == [*range(count)]
    cut_short = pytest.raises(tw.ClosedError)
    with contextlib.nullcontext() if closes else cut_short:
        assert list(channel) == []
    channel.close()


@ranks(3, killed=(0,), paths=SHM)
def test_status_and_errors_use_the_new_ranks(comm):
    side = comm.side
    lose(comm, 0)
    comm = comm.regroup()
    if comm.rank == 0:
        comm.group([0, 1]).send("unwanted", 1)
        comm.recv(1, 7)
        return
    [awaited] = until_blocked(side.pids[1])
    assert (awaited["peer"], awaited["tag"], awaited["group"]) == (1, 7, None)
    report = report_of(side.pids[1])
    assert (report["rank"], report["size"], report["lost"]) == (0, 2, [])
    with pytest.raises(tw.TimeoutError, match="in another group, from world rank 0"):
        comm.recv(0, timeout=0)
    assert [peer["transport"] for peer in comm.stats()["peers"]] == ["shm", "self"]
    comm.send(None, 0, 7)


@ranks(2, paths=SHM)
def test_an_interrupt_at_any_place_loses_no_regroup(comm):
    side, interrupts = comm.side, every_interrupt()
    while True:
        interrupt = next(interrupts, None) if side.rank == 0 else None
        if not comm.broadcast(interrupt is not None):
            break
        with pytest.raises(tw.Error, match="min_size"):  # So the next has something to do.
            comm.regroup(3)
        new = None
        with interrupt or contextlib.nullcontext():
            new = comm.regroup()
        new = new or comm.regroup()
        assert comm.closed and new.size == 2
        comm = new


@ranks(2, paths=BOTH)
def test_an_interrupt_that_comes_with_the_barriers_end_costs_no_call(comm):
    side = comm.side
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            comm.regroup()
    else:
        until_blocked(side.pids[0])
        with side.stopped(0):
            assert comm.regroup() is comm
            os.kill(side.pids[0], signal.SIGINT)
    assert comm.rank == 1 or comm.regroup() is comm
    check_works(comm, (None, None))


@ranks(2, paths=BOTH, env=NO_BUDGET)
def test_closing_after_a_timeout_waits_for_sends_and_not_for_the_regroup(comm):
    if comm.rank == 0:
        comm.isend(pattern(LARGE), 1)
        with pytest.raises(tw.TimeoutError):
            comm.regroup(timeout=BRIEF)
        closing = in_thread(comm.close)
        wait_until(lambda: comm.closed and "tensorwire-regroup" not in str(threading.enumerate()))
        comm.side.tell(1)
        closing.result()
        with pytest.raises(tw.ClosedError):
            comm.regroup()
    else:
        comm.side.hear(0)
        assert is_pattern(comm.recv(0), LARGE)
