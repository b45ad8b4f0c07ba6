"""The table of calls: what each takes and returns."""

import pickle

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, LARGE, NO_BUDGET, SMALL, in_thread, is_pattern, pattern, ranks

import tensorwire as tw

both_sizes = pytest.mark.parametrize("nbytes", [SMALL, LARGE])


def fields(status):
    return status.source, status.tag, status.nbytes, status.shape, status.dtype


@ranks(2)
def test_a_communicator_knows_its_place(comm):
    assert (comm.rank, comm.size, comm.lost) == (comm.side.rank, 2, set())
    assert comm.transport(comm.rank) == "self"
    assert comm.transport(1 - comm.rank) == ("tcp" if comm.side.over_tcp else "shm")


@both_sizes
@ranks(2)
def test_send_returns_once_the_value_may_change(comm, nbytes):
    if comm.rank == 0:
        array = np.empty(nbytes, np.uint8)
        for seed in range(20):
            array[:] = pattern(nbytes, seed)
            assert comm.send(array, 1) is None
            array[:] = 0
    else:
        arrays = [comm.recv() for _ in range(20)]  # All are held, so none may share its memory.
        for seed, array in enumerate(arrays):
            assert is_pattern(array, nbytes, seed)
            assert array.flags.writeable and array.flags.c_contiguous and array.flags.aligned


@both_sizes
@ranks(2)
def test_every_receive_gives_the_same_status(comm, nbytes):
    array = np.arange(nbytes * 2, dtype="i2").reshape(2, nbytes)
    expected = (0, 5, array.nbytes, (2, nbytes), np.dtype("i2"))
    if comm.rank == 0:
        for _ in range(3):
            comm.send(array, 1, 5)
        request = comm.isend(array, dst=1, tag=5)
        assert request.wait() is None
        assert fields(request.status) == expected
        return
    probed = comm.probe(tw.ANY, tw.ANY, timeout=None)
    value, status = comm.recv_from(tag=tw.ANY)
    assert np.array_equal(value, array) and fields(status) == expected and status == probed
    assert pickle.loads(pickle.dumps(status)) == status
    out = np.zeros_like(array)
    assert fields(comm.recv_into(out, src=0, tag=5)) == expected and np.array_equal(out, array)
    request = comm.irecv(tag=tw.ANY)
    assert np.array_equal(request.wait(), array) and fields(request.status) == expected
    out = np.zeros(array.size, "i2")
    request = comm.irecv_into(out, tw.ANY, 5)
    assert fields(request.wait()) == fields(request.status) == expected
    assert np.array_equal(out, array.ravel())


@ranks(2)
def test_the_status_of_a_tree_has_no_shape_or_dtype(comm):
    tree = {"a": np.zeros(3, "f4"), "b": [np.zeros((2, 2), "f8")]}
    comm.send(tree, 1 - comm.rank, 2)
    assert fields(comm.recv_from(tag=2)[1]) == (1 - comm.rank, 2, 44, None, None)


@ranks(2)
def test_tags_use_all_63_bits_and_default_to_zero(comm):
    tags = [2**63 - 1, 2**62, 2**32, 2**32 - 1, 2**31, 1, 0]
    if comm.rank == 0:
        for tag in tags:
            comm.send(tag, 1, tag)
        return
    assert comm.recv() == 0
    for tag in reversed(tags[:-1]):
        value, status = comm.recv_from(np.int32(0), np.int64(tag))
        assert value == status.tag == tag


@both_sizes
@ranks(3, env=NO_BUDGET)
def test_sendrecv_shifts_a_ring_without_any_buffering(comm, nbytes):
    left, right = (comm.rank - 1) % 3, (comm.rank + 1) % 3
    assert is_pattern(comm.sendrecv(pattern(nbytes, comm.rank), right, left, 4), nbytes, left)
    assert is_pattern(comm.sendrecv(pattern(nbytes, 9), comm.rank, comm.rank), nbytes, 9)


@both_sizes
@ranks(2)
def test_probe_leaves_the_message_and_does_not_wait_by_default(comm, nbytes):
    assert comm.probe() is None
    assert comm.probe(timeout=BRIEF) is None
    comm.side.meet()
    if comm.rank == 0:
        comm.send(pattern(nbytes), 1, 3)
        return
    status = wait_until(lambda: comm.probe(0, 3))
    assert comm.probe() is None and comm.probe(1, 3) is None
    assert comm.probe(tag=tw.ANY) == comm.probe(0, 3) == status
    assert is_pattern(comm.recv(status.source, status.tag), nbytes)
    assert comm.probe(0, 3) is None


@ranks(1, paths=["shm"], joins=False)
def test_a_timeout_left_out_is_the_communicators_and_none_is_no_limit(side):
    with tw.init(timeout=BRIEF) as comm:
        assert comm.timeout == BRIEF
        request = comm.irecv(tag=1)
        for call in (
            comm.recv,
            comm.recv_from,
            comm.group([0]).recv,
            request.wait,
            lambda: comm.recv_into(np.zeros(1)),
            lambda: tw.wait_all([request]),
            lambda: tw.wait_any([request]),
        ):
            with pytest.raises(tw.TimeoutError, match=f"after {BRIEF} s"):
                call()
        unlimited = in_thread(comm.recv, timeout=None)
        with pytest.raises(tw.TimeoutError, match=r"after 0\.1 s"):
            comm.recv(tag=2, timeout=0.1)
        comm.send("late", 0)
        assert unlimited.result() == "late"


@both_sizes
@ranks(2)
def test_a_timeout_of_zero_takes_what_has_arrived(comm, nbytes):
    with pytest.raises(tw.TimeoutError):
        comm.recv(timeout=0)
    comm.side.meet()
    if comm.rank == 0:
        comm.send(pattern(nbytes), 1)
    else:
        comm.probe(timeout=None)
        assert is_pattern(comm.recv(timeout=0), nbytes)


def test_the_errors_have_one_base():
    for error in (tw.TimeoutError, tw.ClosedError, tw.PeerLostError, tw.MismatchError):
        assert issubclass(error, tw.Error)
    assert issubclass(tw.Error, RuntimeError) and issubclass(tw.TimeoutError, TimeoutError)


@ranks(3)
def test_nobody_leaves_a_barrier_before_everybody_has_come(comm):
    wildcard = comm.irecv(tw.ANY, tw.ANY)
    for late in range(3):
        if comm.rank == late:
            assert not any(comm.side.has_word(peer, BRIEF) for peer in {0, 1, 2} - {late})
        assert comm.barrier() is None
        comm.side.meet()
    assert not wildcard.done() and comm.probe(tw.ANY, tw.ANY) is None


@ranks(2)
def test_messages_and_new_groups_work_after_a_barrier_timed_out(comm):
    if comm.rank == 0:
        with pytest.raises(tw.TimeoutError, match="barrier"):
            comm.barrier(timeout=BRIEF)
        with pytest.raises(tw.Error):
            comm.barrier()
    comm.side.meet()
    assert comm.sendrecv(comm.rank, 1 - comm.rank, 1 - comm.rank) == 1 - comm.rank
    comm.group([0, 1]).barrier()
