"""Shared pages serve array after array, but never while any process can still see the last one."""

import contextlib
import os
import resource

import numpy as np
import pytest
from support.children import wait_until
from support.pages import filled, limit_descriptors, pages_of, shared_arrays, use_up_descriptors
from support.ranks import BRIEF, KIB, MIB, NO_BUDGET, counter, in_thread, ranks
from support.shortage import room_for

import tensorwire as tw
from tensorwire import _core

SIZE = 256 * KIB
SHM = ["shm"]


def scribble():
    """Overwrite all memory that can be reused, and return which it was."""
    arrays = [filled(SIZE, 255) for _ in range(8)]
    return {*map(pages_of, arrays)}


def warm_up(comm):
    """Afterwards rank 0's next array lies in pages that rank 1 has mapped."""
    if comm.rank == 0:
        comm.send(filled(SIZE), 1, copy=False)
    elif comm.rank == 1:
        comm.recv(0)
    comm.side.meet()


@contextlib.contextmanager
def child_that_checks(check):
    """Forks at once. The child calls `check` when the block is over, and it must hold."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    try:
        yield
    finally:
        os.close(writer)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("into", [False, True], ids=["recv", "recv_into"])
@ranks(2, paths=SHM)
def test_a_stream_needs_no_new_pages_or_descriptors(comm, into):
    def step(number):
        if comm.rank == 0:
            comm.send([filled(SIZE, number), filled(2 * SIZE, number)], 1, copy=False)
        elif into:
            comm.recv_into(out := [np.zeros(SIZE, "u1"), np.zeros(2 * SIZE, "u1")])
            assert all((leaf == number).all() for leaf in out)
        else:
            assert all((leaf == number).all() for leaf in comm.recv())
        comm.barrier()

    step(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit := 64, limit))
    with contextlib.suppress(OSError):
        while True:
            os.open(os.devnull, os.O_RDONLY)
    for number in range(1, 20):
        step(number)
    if comm.rank == 1 and not into:
        assert counter(comm, "handed_off", 0) == 20


@ranks(3, paths=SHM)
def test_pages_that_were_handed_on_come_free_with_their_last_view(comm):
    for fill in range(3):  # The later rounds find them mapped.
        if comm.rank == 0:
            original = pages_of(array := filled(SIZE, fill))
            comm.send(array, 1, copy=False)
            del array
        elif comm.rank == 1:
            comm.send(comm.recv(0), 2, copy=False)
        else:
            view = comm.recv(1)[-5:]
        comm.side.meet()
        reused = scribble()
        comm.side.meet()
        if comm.rank == 0:
            assert original not in reused
        if comm.rank == 2:
            assert (view == fill).all()
            del view
        comm.side.meet()
        if comm.rank == 0:
            arrays = [tw.empty(SIZE, "u1") for _ in range(9)]
            again = next(array for array in arrays if pages_of(array) == original)
            del arrays, again


@ranks(2, paths=SHM)
def test_pages_that_come_back_are_not_the_array_that_was_given_away(comm):
    array, peer = filled(SIZE, 0), 1 - comm.rank
    for hop in range(10):
        if hop % 2 == comm.rank:
            comm.send(array, peer, copy=False)
            continue
        given, array = array, comm.recv()
        assert (array == hop).all()
        array += 1
        if hop > 0:
            assert pages_of(array) == pages_of(given) and not np.shares_memory(array, given)
            with pytest.raises(ValueError, match="given away"):
                comm.send(given, peer)
        del given


@pytest.mark.parametrize("copy", [False, True])
@ranks(2, paths=SHM)
def test_parts_of_one_array_travel_apart_and_together(comm, copy):
    for fill in range(0, 9, 3):
        if comm.rank == 0:
            whole = filled(2 * SIZE, fill)
            whole[SIZE:] += 1
            comm.send(whole[:SIZE], 1, copy=False)
            comm.send(whole[SIZE:], 1, copy=False)
            del whole
            leaves = comm.recv()
            filled(2 * SIZE, 255)
            assert [{*np.unique(leaf)} for leaf in leaves] == [{fill}, {fill + 1}, {fill + 2}]
            del leaves
        else:
            comm.isend([comm.recv(), comm.recv(), filled(SIZE, fill + 2)], 0, copy=copy).wait()
    if comm.rank == 0:  # Once the sender is known to wait, a copy may as well go through the link.
        assert counter(comm, "copied_from_view", 1) if copy else counter(comm, "handed_off", 1) == 3


@ranks(2, paths=SHM)
def test_a_tree_may_mix_mapped_pages_new_pages_and_other_leaves(comm):
    warm_up(comm)
    for fill in range(3):
        if comm.rank == 0:
            tree = [
                filled(SIZE, fill),
                np.full(SIZE, fill),
                filled(2 * SIZE, fill),
                np.full(3, fill),
            ]
            comm.send(tree, 1, copy=False)
        else:
            tree = comm.recv()
            assert all((leaf == fill).all() for leaf in tree)
        del tree
        comm.side.meet()


@ranks(2, paths=SHM, env=NO_BUDGET)
def test_a_message_that_was_put_back_holds_its_pages(comm):
    warm_up(comm)
    if comm.rank == 0:
        comm.send(filled(SIZE, 7), 1, copy=False)
        scribble()
    else:
        comm.probe(0, timeout=None)
        with pytest.raises(tw.TimeoutError):
            comm.sendrecv(np.zeros(MIB), 0, 0, timeout=BRIEF)  # Only its receive succeeds.
    comm.side.meet()
    assert comm.rank == 0 or (comm.recv() == 7).all()


@ranks(3, paths=SHM, env=NO_BUDGET)
def test_a_sender_that_aborts_midway_never_delivers_its_next_array(comm):
    side = comm.side
    with side.join("keeps-the-pool"):
        if comm.rank == 0:
            original = pages_of(array := filled(SIZE, 7))
            request = comm.isend(array, 1, copy=False)
            side.meet()
            side.hear(2)
            comm.probe(1, timeout=BRIEF)  # This passes the pages.
            comm.abort()
            with pytest.raises(tw.ClosedError):
                request.wait()
            del request, array
            assert original in scribble()
            side.tell(2)
        elif comm.rank == 1:
            comm.probe(0, timeout=None)
            side.meet()
            side.hear(2)
            request = comm.irecv(0)  # This claims the offer, and asks for the pages.
            side.tell(2)
            with pytest.raises(tw.PeerLostError):
                request.wait()
        else:
            side.meet()
            with contextlib.ExitStack() as stack:
                with side.stopped(0):
                    side.tell(1)
                    side.hear(1)
                    stack.enter_context(side.stopped(1))
                side.tell(0)
                side.hear(0)


@ranks(2, paths=SHM, env=NO_BUDGET)
def test_pages_of_a_withdrawn_gift_are_reused(comm):
    warm_up(comm)
    if comm.rank == 0:
        original = pages_of(array := filled(SIZE, 7))
        assert comm.isend(array, 1, copy=False).cancel()
        del array
        array = filled(SIZE, 8)
        assert pages_of(array) == original
        comm.side.tell(1)
        comm.send(array, 1, copy=False)
    else:
        comm.side.hear(0)
        assert (comm.recv() == 8).all()


@ranks(2, paths=SHM, killed=[1])
def test_pages_of_a_holder_that_died_are_freed_and_not_reused(comm):
    if comm.rank == 1:
        comm.held = comm.recv()
        return
    original = pages_of(array := filled(SIZE))
    comm.send(array, 1, copy=False)
    del array
    comm.side.kill(1)
    assert original not in scribble()
    wait_until(lambda: shared_arrays() == 0)


@pytest.mark.parametrize("forker", [0, 1], ids=["maker", "receiver"])
@ranks(2, paths=SHM)
def test_a_forked_child_keeps_what_its_parent_drops(comm, forker):
    warm_up(comm)
    arrays = [filled(SIZE, 7) if comm.rank == 0 else comm.recv()]
    if comm.rank == 0:
        comm.send(arrays[0], 1, copy=False)
    with contextlib.ExitStack() as stack:
        if comm.rank == forker:
            stack.enter_context(child_that_checks(lambda: (arrays[0] == 7).all()))
        arrays.clear()
        comm.side.meet()
        scribble()
        comm.side.meet()


@ranks(1, paths=SHM, joins=False)
def test_so_does_one_that_was_forked_before_joining(side):
    arrays = [filled(SIZE, 7)]
    with child_that_checks(lambda: (arrays[0] == 7).all()), side.join():
        arrays.clear()
        scribble()


@ranks(1, paths=SHM)
def test_a_forked_child_has_no_pool_and_frees_only_its_own_hold(comm):
    def drop_and_scribble():
        arrays.clear()
        return shared_arrays() == 0 and original not in scribble()

    arrays = [filled(SIZE, 7)]
    original = pages_of(arrays[0])
    scribble()
    with child_that_checks(drop_and_scribble):
        pass
    assert original not in scribble() and (arrays[0] == 7).all()
    arrays.clear()
    assert original in scribble()


@ranks(2, paths=SHM, torch=True)
def test_threads_hold_and_drop_tensors_in_any_order(comm):
    import torch

    def produce(tag):
        for number in range(200):
            comm.send(tw.empty(SIZE // 4, torch.int32).fill_(number), 1, tag, copy=False)

    def consume(tag):
        random, held = np.random.default_rng(tag), []
        for number in range(200):
            held.append((number, comm.recv(0, tag)))
            while held and random.random() < 0.5:
                fill, tensor = held.pop(random.integers(len(held)))
                assert (tensor.numpy() == fill).all()

    torch.set_num_threads(1)
    for thread in [in_thread(consume if comm.rank else produce, tag) for tag in range(3)]:
        thread.result()


@ranks(2, paths=SHM, env={"TENSORWIRE_RECYCLE_LIMIT": "1MiB"})
def test_idle_pages_and_receive_memory_share_a_limit_and_go_at_close(comm):
    peer = 1 - comm.rank
    held = [comm.sendrecv(filled(SIZE), peer, peer, copy=n < 4) for n in range(12)]
    comm.barrier()
    while held:
        del held[0]
        assert _core.recycled_bytes() <= MIB
    assert shared_arrays() > 0
    comm.close()
    assert shared_arrays() == _core.recycled_bytes() == 0


@ranks(1, paths=SHM)
def test_idle_pages_make_way_when_memory_is_short(comm):
    with room_for(100 * MIB):
        arrays = [tw.empty(MIB, "u1") for _ in range(3)]
        del arrays
        assert _core.recycled_bytes() > 0
        with pytest.raises(MemoryError, match="no memory for"):
            tw.empty(200 * MIB, "u1")
        assert shared_arrays() == 0


@ranks(1, paths=SHM)
def test_idle_pages_leave_descriptors_for_the_program_and_for_new_arrays(comm):
    arrays = [tw.empty(1, "u1") for _ in range(600)]
    del arrays
    assert shared_arrays() <= 2 * 512
    limit_descriptors(spare=1)
    array = filled(SIZE)
    assert pages_of(array) != 0
    assert shared_arrays() <= 2 * (resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    use_up_descriptors()
    del array
    array = filled(2 * SIZE)
    assert _core.recycled_bytes() == 0 and array.all()


@ranks(1, paths=SHM)
def test_a_known_dtype_changes_nothing_about_shapes(comm):
    for _ in range(2):
        for shape in (3, (), (2, 0), [2, 3], (True, np.int8(2))):
            assert tw.empty(shape, "f4").shape == tuple(map(int, np.atleast_1d(shape)))
        for shape in (-1, (2, -1), (0, 2**61), 2**64, (1,) * 65):
            with pytest.raises(ValueError, match="shape"):
                tw.empty(shape, "f4")
        for shape in (None, 3.0, (3.0,)):
            with pytest.raises(TypeError):
                tw.empty(shape, "f4")
