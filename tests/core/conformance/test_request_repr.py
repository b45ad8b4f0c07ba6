"""A request says what it does and how far it is, and saying so changes nothing."""

import gc
import os

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import LARGE, NO_BUDGET, pattern, ranks

import tensorwire as tw


def text(aim, state):
    return f"<tensorwire request to {aim}: {state}>"


@ranks(2, env=NO_BUDGET)
def test_it_names_the_call_and_follows_its_state(comm):
    group = comm.group([1, 0])
    peer = 1 - group.rank
    sending, anything = group.isend(pattern(LARGE), peer, 3), comm.irecv(tw.ANY, tw.ANY)
    assert repr(sending) == text(f"send to rank {peer} on tag 3", "pending")
    assert repr(anything) == text("receive from any rank on any tag", "pending")
    anything.cancel()
    assert repr(anything) == text("receive from any rank on any tag", "cancelled")
    comm.side.meet()
    misfit = group.irecv_into(np.zeros(1), peer, 3)
    wait_until(lambda: repr(misfit) == text(f"receive from rank {peer} on tag 3", "failed"))
    group.recv(peer, 3)
    wait_until(lambda: repr(sending) == text(f"send to rank {peer} on tag 3", "done"))


@ranks(2)
def test_a_collective_is_named_by_its_call(comm):
    aim = "finish all_reduce(op=sum) of float32[4]"
    if comm.rank == 1:
        comm.side.hear(0)
    request = comm.iall_reduce(np.ones(4, "f4"))
    if comm.rank == 0:
        assert repr(request) == text(aim, "pending")
        comm.side.tell(1)
    request.wait()
    assert repr(request) == text(aim, "done")


@ranks(1, paths=["shm"])
def test_it_leaves_the_message_unbuilt(comm):
    request = comm.irecv(0)
    comm.send(["value"], 0)
    wait_until(lambda: repr(request) == text("receive from rank 0 on tag 0", "done"))
    assert ["value"] not in gc.get_referents(request)
    assert request.wait() == ["value"] and ["value"] in gc.get_referents(request)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@ranks(1, paths=["shm"])
def test_it_works_in_a_forked_child_and_after_close(comm):
    request, aim = comm.irecv(0, 2), "receive from rank 0 on tag 2"
    if (child := os.fork()) == 0:
        try:
            os._exit(repr(request) != text(aim, "pending"))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    comm.close()
    assert repr(request) == text(aim, "failed")


@ranks(1, paths=["shm"])
def test_one_whose_call_is_still_reading_its_arguments_has_one_too(comm):
    seen = []

    class Rank:
        def __index__(self):
            seen.extend(repr(one) for one in gc.get_objects() if type(one) is tw.Request)
            return 0

    comm.irecv(Rank()).cancel()
    assert "<tensorwire request>" in seen
