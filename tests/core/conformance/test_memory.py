"""Shared pages and recycled receive memory are given back."""

import gc
import os

import numpy as np
import psutil
import pytest
from support.children import wait_until
from support.pages import ONE_HOST, filled, limit_descriptors, shared_arrays, use_up_descriptors
from support.ranks import KIB, LARGE, MIB, counter, is_pattern, pattern, ranks

from tensorwire import _core


@ranks(2, paths=ONE_HOST, env={"TENSORWIRE_RECYCLE_LIMIT": "0"})
def test_pages_go_when_their_last_holder_drops_them(comm):
    if comm.rank == 0:
        comm.isend(filled(LARGE), 1, copy=False).wait()
        assert shared_arrays() == 0
        return comm.side.tell(1)
    view = comm.recv()[5:]
    comm.side.hear(0)
    assert shared_arrays() > 0 and view.all()
    del view
    assert shared_arrays() == 0


@ranks(2, paths=ONE_HOST, killed=[0])
def test_pages_outlive_their_maker_and_the_communicator(comm):
    if comm.rank == 0:
        kept = filled(LARGE, 2)
        comm.isend(kept, 1).wait()
        comm.send(filled(LARGE), 1, copy=False)
        return
    copied, given = comm.recv(), comm.recv()
    comm.side.kill(0)
    given += copied
    holdings = shared_arrays()
    wait_until(lambda: comm.lost)
    comm.close()
    assert (given == 3).all() and holdings > 0
    del given
    assert shared_arrays() == 0


@pytest.mark.parametrize("end", ["drop", "kill"])
@ranks(2, paths=ONE_HOST, killed=[0])
def test_a_receiver_lets_go_of_pages_that_it_only_copied_from(comm, end):
    if comm.rank == 0:
        comm.isend(array := filled(LARGE), 1).wait()
        comm.side.hear(1)
        del array
        return
    assert comm.recv().all() and shared_arrays() > 0
    comm.side.tell(0) if end == "drop" else comm.side.kill(0)
    wait_until(lambda: shared_arrays() == 0)  # No call is needed for it.
    if end == "drop":
        comm.side.kill(0)


@ranks(2, paths=ONE_HOST)
def test_a_gift_that_is_never_received_goes_with_its_group(comm):
    group = comm.group([0, 1])
    if comm.rank == 0:
        group.send(filled(LARGE), 1, copy=False)
    comm.barrier()
    assert comm.rank == 0 or shared_arrays() > 0
    group.close()
    wait_until(lambda: shared_arrays() == 0)


@pytest.mark.slow
@pytest.mark.parametrize("copy", [False, True])
@ranks(2)
def test_a_long_stream_leaks_no_memory_or_descriptors(comm, copy):
    def stream(count):
        for number in range(count):
            if comm.rank == 0:
                comm.isend(filled(MIB, number % 251), 1, copy=copy).wait()
            else:
                assert comm.recv()[-1] == number % 251
        comm.barrier()
        wait_until(lambda: shared_arrays() == 0)
        gc.collect()
        return process.num_fds(), process.memory_info().rss - _core.recycled_bytes()

    process = psutil.Process()
    limit_descriptors(spare=60)
    before, after = stream(60), stream(200)
    assert after[0] == before[0] and after[1] < before[1] + 32 * MIB
    if comm.rank == 1 and not comm.side.over_tcp:
        mapped = counter(comm, "copied_from_view" if copy else "handed_off", 0)
        # Timing may send a copy through cells instead.
        assert mapped > 0 and mapped + (counter(comm, "streamed", 0) if copy else 0) == 260


@ranks(2, paths=["shm"])
def test_holding_many_gifts_leaves_descriptors_for_the_program(comm):
    limit_descriptors(spare=60)
    peer = 1 - comm.rank
    held = [comm.sendrecv(filled(512 * KIB, n), peer, peer, copy=False) for n in range(200)]
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(30)]
    assert len(files) == 30
    assert all((comm.sendrecv(held[n], peer, peer, copy=False) == n).all() for n in range(200))


@pytest.mark.parametrize("who", [0, 1], ids=["sender", "receiver"])
@ranks(2, paths=ONE_HOST)
def test_with_no_descriptor_to_spare_a_gift_is_copied(comm, who):
    if comm.rank == who:
        use_up_descriptors()
    comm.side.meet()
    for fill in range(3):
        if comm.rank == 0:
            comm.send(filled(LARGE, fill), 1, copy=False)
        else:
            assert (comm.recv() == fill).all() and counter(comm, "handed_off", 0) == 0


@pytest.mark.slow
@ranks(2, env={"TENSORWIRE_RECYCLE_LIMIT": "8MiB"})
def test_recycled_memory_is_reused_bounded_and_given_back_when_idle(comm):
    if comm.rank == 0:
        for seed in range(20):
            comm.side.hear(1)
            comm.send(pattern(LARGE, seed), 1)
        return

    def receive():
        comm.side.tell(0)
        return comm.recv()

    held = [receive() for _ in range(10)]
    view = held[0][1:]
    assert _core.recycled_bytes() == 0
    del held
    assert 0 < _core.recycled_bytes() <= 8 * MIB
    assert len({receive().ctypes.data for _ in range(10)}) < 10, "no memory was reused"
    assert np.array_equal(view, pattern(LARGE)[1:]), "memory was reused while a view held it"
    wait_until(lambda: _core.recycled_bytes() == 0)


@ranks(2)
def test_a_forked_child_cannot_change_a_received_array(comm):
    array = comm.sendrecv(pattern(LARGE), 1 - comm.rank, 1 - comm.rank)
    if (child := os.fork()) == 0:
        array[:] = 0
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and is_pattern(array, LARGE)
