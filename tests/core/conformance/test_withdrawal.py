"""Promise 4: a timeout, a cancel or Ctrl-C damages nothing."""

import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import (
    BRIEF,
    KIB,
    LARGE,
    MIB,
    NO_BUDGET,
    SMALL,
    ctrl_c_during,
    in_thread,
    is_pattern,
    pattern,
    ranks,
)

import tensorwire as tw

ways = pytest.mark.parametrize("way", ["timeout", "cancel", "ctrl-c"])


def withdraw(way, blocking, starting, *args):
    if way == "timeout":
        with pytest.raises(tw.TimeoutError):
            blocking(*args, timeout=BRIEF)
    elif way == "ctrl-c":
        ctrl_c_during(lambda: blocking(*args))
    else:
        request = starting(*args)
        assert request.cancel() is True and request.done() and request.cancel() is False
        assert request.status is None
        with pytest.raises(tw.Error, match="cancelled"):
            request.wait()


@ways
@ranks(2)
def test_a_late_message_goes_to_the_next_receive(comm, way):
    for nbytes in (SMALL, LARGE):
        if comm.rank == 0:
            comm.side.hear(1)
            comm.send(pattern(nbytes), 1)
            continue
        out = np.zeros(nbytes, np.uint8)
        withdraw(way, comm.recv_into, comm.irecv_into, out)
        withdraw(way, comm.recv, comm.irecv, 0)
        comm.side.tell(0)
        assert is_pattern(comm.recv(), nbytes) and not out.any()


@ways
@ranks(2)
def test_a_send_is_withdrawn_without_the_peers_help_and_never_arrives(comm, way):
    request = comm.irecv() if comm.rank == 1 else None
    comm.side.meet()
    if comm.rank == 0:
        with comm.side.stopped(1):
            withdraw(way, comm.send, comm.isend, pattern(LARGE, 1), 1)
            withdraw(way, comm.recv, comm.irecv, 1)
        comm.send(pattern(LARGE, 2), 1)
        comm.send(None, 1, 1)
    else:
        assert is_pattern(request.wait(), LARGE, 2)
        comm.recv(0, 1)
        assert comm.probe(tw.ANY, tw.ANY) is None


@ranks(2, env=NO_BUDGET)
def test_a_send_that_was_probed_or_did_not_fit_can_still_be_withdrawn(comm):
    if comm.rank == 0:
        request = comm.isend(pattern(LARGE), 1)
        comm.side.hear(1)
        assert request.cancel()
        comm.side.tell(1)
        comm.send("instead", 1)
        return
    assert comm.probe(timeout=None).nbytes == LARGE
    with pytest.raises(tw.MismatchError):
        comm.recv_into(np.zeros(1))
    comm.side.tell(0)
    comm.side.hear(0)
    assert comm.recv() == "instead"


@ranks(2)
def test_what_is_buffered_or_taken_in_cannot_be_cancelled(comm):
    for nbytes in (SMALL, LARGE):
        if comm.rank == 0:
            request = comm.isend(pattern(nbytes), 1)
            request.wait()
            assert request.cancel() is False
            comm.send(None, 1, 1)
        else:
            comm.recv(0, 1)
            request = comm.irecv()
            assert request.cancel() is False and is_pattern(request.wait(), nbytes)


def strided(nbytes):
    """Its payload needs its sender on every path."""
    return np.repeat(pattern(nbytes), 2)[::2]


@pytest.mark.parametrize("call", ["recv", "recv_into"])
@pytest.mark.parametrize("way", ["timeout", "ctrl-c"])
@ranks(2, env=NO_BUDGET)
def test_a_matched_receive_outlasts_its_timeout_and_ctrl_c(comm, way, call):
    if comm.rank == 0:
        comm.send(strided(LARGE), 1)
        comm.send("second", 1)
        return
    out = np.zeros(LARGE, np.uint8)
    receive = comm.recv if call == "recv" else lambda **rest: comm.recv_into(out, **rest)

    def resume():
        time.sleep(5 * BRIEF)
        os.kill(comm.side.pids[0], signal.SIGCONT)

    comm.probe(timeout=None)
    with comm.side.stopped(0):
        if way == "timeout":
            in_thread(resume)
            result = receive(timeout=BRIEF)
        else:
            ctrl_c_during(lambda: receive(), resume)
            # An interrupted recv cannot return its value, so that is kept for the next.
            result = comm.recv(timeout=0) if call == "recv" else None
    assert is_pattern(result if call == "recv" else out, LARGE)
    assert comm.recv() == "second"


@ranks(2, env=NO_BUDGET)
def test_a_send_that_is_under_way_completes_before_ctrl_c_is_raised(comm):
    nbytes = 32 * MIB  # More than the rings and sockets hold.
    if comm.rank == 0:
        array = strided(nbytes)
        with pytest.raises(KeyboardInterrupt):
            comm.send(array, 1)
            comm.side.hear(1)  # The send may have finished first.
        array[:] = 0
        return
    out = np.zeros(nbytes, np.uint8)
    request = comm.irecv_into(out)
    while not out[0]:
        pass
    os.kill(comm.side.pids[0], signal.SIGINT)
    request.wait()
    assert is_pattern(out, nbytes)


@ranks(2, env=NO_BUDGET)
def test_a_timeout_or_ctrl_c_only_stops_a_wait(comm):
    if comm.rank == 1:
        comm.side.hear(0)
        comm.send(comm.recv(), 0)
        return
    requests = [comm.isend(pattern(LARGE), 1), comm.irecv(1)]
    waits = [request.wait for request in requests]
    waits += [
        lambda wait=wait, **rest: wait(requests, **rest) for wait in (tw.wait_all, tw.wait_any)
    ]
    for wait in waits:
        with pytest.raises(tw.TimeoutError, match="still running"):
            wait(timeout=BRIEF)
        ctrl_c_during(lambda wait=wait: wait())
    ctrl_c_during(lambda: comm.probe(timeout=None))
    assert not any(request.done() for request in requests)
    comm.side.tell(1)
    assert is_pattern(tw.wait_all(requests)[1], LARGE)


@ranks(2)
def test_a_sendrecv_that_times_out_loses_nothing(comm):
    if comm.rank == 0:
        comm.side.hear(1)  # It is busy, so it takes nothing in.
        assert comm.recv() == "sent all the same"
        comm.send("answer", 1)
        comm.side.hear(1)
        assert comm.probe() is None
        return
    with pytest.raises(tw.TimeoutError):
        comm.sendrecv("sent all the same", 0, 0, timeout=BRIEF)
    comm.side.tell(0)
    wait_until(comm.probe)
    with comm.side.stopped(0), pytest.raises(tw.TimeoutError):
        comm.sendrecv(pattern(LARGE), 0, 0, timeout=BRIEF)
    assert comm.recv(timeout=0) == "answer"
    comm.send(None, 0, 1)
    comm.side.tell(0)


@ranks(2)
def test_a_signal_whose_handler_returns_disturbs_nothing(comm):
    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: (handled.append(1), comm.send("in handler", 0, 1)))
    comm.side.meet()
    if comm.rank == 0:
        os.kill(comm.side.pids[1], signal.SIGUSR1)
        assert comm.recv(1, 1) == "in handler"
        comm.send(pattern(LARGE), 1)
    else:
        assert is_pattern(comm.recv(), LARGE) and handled == [1]


@pytest.mark.parametrize("budget", [0, 4 * MIB])
@ranks(2, joins=False)
def test_cancels_and_timeouts_that_race_lose_and_repeat_nothing(side, budget):
    os.environ["TENSORWIRE_BUDGET"] = str(budget)
    chance = random.Random(side.rank)
    with side.join() as comm:
        if comm.rank == 0:
            side.tell(1, send_and_cancel(comm, chance))
        else:
            assert receive_and_cancel(comm, chance) == side.hear(0)


def send_and_cancel(comm, chance):
    committed = []
    for number in range(600):
        message = (number, np.full(chance.choice([8, 40 * KIB, 200 * KIB]), number % 251, "u1"))
        request = comm.isend(message, 1)
        for _ in range(chance.randrange(2000)):
            pass
        if not request.cancel():
            request.wait()
            committed.append(number)
    comm.send(None, 1)
    return committed


def receive_and_cancel(comm, chance):
    received = []
    while True:
        try:
            if chance.random() < 0.5:
                message = comm.recv(timeout=chance.random() * 1e-4)
            elif (request := comm.irecv()).cancel():
                continue
            else:
                message = request.wait()
        except tw.TimeoutError:
            continue
        if message is None:
            return received
        assert (message[1] == message[0] % 251).all()
        received.append(message[0])


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@ranks(2)
def test_a_storm_of_interrupts_loses_and_reorders_nothing(comm, error):
    count = 1500
    if comm.rank == 0:
        for number in range(count):
            comm.send([number, np.zeros(200 * KIB * (number % 7 == 0), "u1")], 1)
        return
    received, armed = [], []
    comm.sendrecv(np.zeros(0, "u1"), 1, 1)  # A dtype's first arrival runs Python.

    def interrupt(*_):
        if armed:
            armed.clear()
            raise error

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
    while len(received) < count:
        try:
            armed.append(True)
            # No bytecode runs between the return and the append, where Python could drop a value.
            received.extend(map(comm.recv, itertools.repeat(0, count - len(received))))
            armed.clear()
        except error:
            pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert [message[0] for message in received] == [*range(count)]
