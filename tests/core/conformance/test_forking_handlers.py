"""A signal's handler that forks during a call. The child must leave the call to its parent."""

import sys

import numpy as np
import pytest
from support.forks import CHILD_REFUSED, forked_during, outcome_in_parent
from support.ranks import LARGE, SMALL, is_pattern, pattern, ranks

import tensorwire as tw

CHILD_EXITED = 8


def send_large(comm, other):
    comm.send(pattern(LARGE), 0)


def receive_large(comm, other):
    assert is_pattern(comm.recv(0), LARGE)


def fill(comm, other):
    comm.recv_into(out := np.zeros(LARGE, np.uint8), 1)
    return is_pattern(out, LARGE)


def across(comm, other):
    return is_pattern(tw.wait_any([other.irecv(1), comm.irecv(1)]).wait(), LARGE)


def merged(comm, other):
    return [value for _, value in tw.merge([tw.Channel(comm, 1)], timeout=None)] == ["only"]


def feed(comm, other):
    with tw.Channel(comm, 0) as channel:
        channel.send("only")


# What rank 0 blocks in, which is true if it went well, and what rank 1 then does to end it.
CALLS = {
    "recv": (lambda comm, _: is_pattern(comm.recv(1), LARGE), send_large),
    "recv_into": (fill, send_large),
    "send": (lambda comm, _: comm.send(pattern(LARGE), 1) is None, receive_large),
    "sendrecv": (
        lambda comm, _: is_pattern(comm.sendrecv(pattern(LARGE), 1, 1), LARGE),
        lambda comm, _: comm.sendrecv(pattern(LARGE), 0, 0),
    ),
    "probe": (
        lambda comm, _: comm.probe(1, timeout=None) and is_pattern(comm.recv(1), LARGE),
        send_large,
    ),
    "wait": (lambda comm, _: is_pattern(comm.irecv(1).wait(), LARGE), send_large),
    "wait_all": (lambda comm, _: is_pattern(tw.wait_all([comm.irecv(1)])[0], LARGE), send_large),
    "wait_across": (across, send_large),
    "merge": (merged, feed),
    "all_reduce": (
        lambda comm, _: (comm.all_reduce(np.ones(SMALL)) == 2).all(),
        lambda comm, _: comm.all_reduce(np.ones(SMALL)),
    ),
    "regroup": (lambda comm, _: comm.regroup() is comm, lambda comm, _: comm.regroup()),
}


@pytest.mark.parametrize("exits", [False, True], ids=["returns", "exits"])
@pytest.mark.parametrize("name", CALLS)
@ranks(2, env={"TENSORWIRE_BUDGET": "0"})
def test_a_blocked_call_raises_in_the_child_and_goes_on_in_the_parent(comm, name, exits):
    block, unblock = CALLS[name]
    other = comm.side.join("other") if name == "wait_across" else None
    if comm.rank == 1:
        comm.side.hear(0)
        unblock(comm, other)
    else:
        in_child = (lambda: sys.exit(CHILD_EXITED)) if exits else (lambda: None)
        went_well, statuses = forked_during(
            lambda: block(comm, other), lambda: comm.side.tell(1), in_child
        )
        assert went_well and statuses == [CHILD_EXITED if exits else CHILD_REFUSED]
    comm.barrier()
    if other is not None:
        other.close()


@ranks(2)
def test_a_child_that_is_forked_while_a_value_is_read_does_not_send_it(comm):
    class Forking:
        def __init__(self, fork):
            self.fork = fork

    def flatten(one):
        one.fork()
        return "flat"

    tw.register(Forking, name="forking", flatten=flatten, unflatten=lambda text: text)
    if comm.rank == 0:
        _, statuses = outcome_in_parent(lambda fork: comm.send(Forking(fork), 1))
        assert statuses == [CHILD_REFUSED]
        comm.send("next", 1)
    else:
        assert [comm.recv(0), comm.recv(0)] == ["flat", "next"]
