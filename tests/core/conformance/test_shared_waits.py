"""A blocked `wait_all` or `wait_any` hears of its own requests, whoever else waits for them."""

import pytest
from support.children import DEADLINE, wait_until
from support.ranks import BRIEF, in_thread, ranks

import tensorwire as tw

MANY = 300


def blocked_in(comm, wait, requests, peer=1):
    """The call's future, once it counts as waiting for `peer`, and so has given up spinning."""
    before = comm.stats()["peers"][peer]["seconds_waited"]
    waiting = in_thread(wait, requests, timeout=DEADLINE)
    wait_until(lambda: comm.stats()["peers"][peer]["seconds_waited"] > before)
    return waiting


@ranks(2)
def test_other_requests_neither_end_a_wait_nor_hide_its_own(comm):
    if comm.rank == 1:
        for number in range(MANY):
            comm.send(number, 0, MANY)
        comm.side.hear(0)
        comm.send("at last", 0, MANY - 1)
        comm.side.hear(0)
        return
    quiet = [comm.irecv(1, tag) for tag in range(MANY)]
    waiting = blocked_in(comm, tw.wait_any, quiet + quiet)
    assert tw.wait_all([comm.irecv(1, MANY) for _ in range(MANY)]) == [*range(MANY)]
    assert comm.irecv(1, MANY).cancel()
    assert not waiting.done()
    comm.side.tell(1)
    assert waiting.result(DEADLINE) is quiet[-1]
    assert all(request.cancel() for request in quiet[:-1])
    comm.side.tell(1)


@ranks(3)
def test_a_wait_that_shares_its_requests_outlasts_the_one_that_came_first(comm):
    if comm.rank != 0:
        comm.side.hear(0)
        return
    own_of_first, *shared = (comm.irecv(1, tag) for tag in range(MANY))
    own_of_second = comm.irecv(2)
    first = blocked_in(comm, tw.wait_any, [own_of_first, *shared])
    second = blocked_in(comm, tw.wait_all, [own_of_second, *shared], peer=2)
    own_of_first.cancel()
    assert first.result(DEADLINE) is own_of_first
    shared[-1].cancel()
    assert "cancelled" in str(second.exception(DEADLINE / 2))
    assert all(request.cancel() for request in [own_of_second, *shared[:-1]])
    comm.side.tell(1)
    comm.side.tell(2)


@ranks(2)
def test_requests_can_be_waited_for_again_after_a_timeout(comm):
    if comm.rank == 1:
        comm.side.hear(0)
        comm.send("second time", 0, 7)
        comm.side.hear(0)
        return
    quiet = [comm.irecv(1, tag) for tag in range(MANY)]
    with pytest.raises(tw.TimeoutError):
        tw.wait_any(quiet, timeout=BRIEF)
    waiting = blocked_in(comm, tw.wait_any, quiet)
    comm.side.tell(1)
    assert waiting.result(DEADLINE / 2).wait() == "second time"
    comm.side.tell(1)
