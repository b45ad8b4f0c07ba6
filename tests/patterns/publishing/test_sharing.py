"""One copy of each version on the publisher's host."""

import os
import resource

import numpy as np
import pytest
from support.children import wait_until
from support.pages import limit_descriptors, pages_of, use_up_descriptors
from support.ranks import MIB, ranks
from support.versions import number_of, version, versions_kept

import tensorwire as tw

SHM = ["shm"]


@ranks(3, paths=SHM)
def test_all_map_one_copy_and_their_writes_stay_their_own(comm):
    if comm.rank == 0:
        publisher = tw.Publisher(comm)
        publisher.publish(version(1))
    got = tw.Subscriber(comm, 0).recv()
    inodes = comm.all_gather([pages_of(got[key]) for key in ("first", "page", "last")])
    assert inodes == [[*versions_kept()] * 3] * 3
    for leaf in got.values():
        leaf += comm.rank + 1
    comm.barrier()
    assert number_of(got) == comm.rank + 2 and number_of(tw.Subscriber(comm, 0).recv()) == 1
    # It is the written values that are passed on, and not the pages under them.
    passed_on = comm.sendrecv(got, (comm.rank + 1) % 3, (comm.rank - 1) % 3, copy=False)
    assert number_of(passed_on) == (comm.rank - 1) % 3 + 2
    comm.barrier()


@ranks(1, paths=SHM)
def test_tied_leaves_are_stored_once_and_arrive_apart(comm):
    tied = np.ones(4 * MIB, "u1")
    with tw.Publisher(comm) as weights:
        weights.publish([b"odd", tied, tied[:], tied.view("i4")])
        _, first, second, third = tw.Subscriber(comm, 0).recv()
        [size] = {
            entry.stat().st_size
            for entry in os.scandir("/proc/self/fd")
            if entry.stat().st_ino == pages_of(first)
        }
    assert size < 5 * MIB
    first += 1
    assert (second == 1).all() and (third == 0x01010101).all()


@ranks(2, paths=SHM)
def test_pages_are_reused_only_once_nobody_holds_them(comm):
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            for number in range(1, 31):
                weights.publish(version(number))
                comm.recv(1)
        return
    weights, inodes = tw.Subscriber(comm, 0), []
    for number in range(1, 31):
        got = weights.recv()
        inodes.append(pages_of(got["last"]))
        if number == 3:
            kept = got["last"][1, 5:7]
        comm.send(None, 0)
    assert (kept == 3).all() and inodes[2] not in inodes[3:] and len(set(inodes)) < 10


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@ranks(1, paths=SHM)
def test_a_forked_child_keeps_what_was_received_and_nothing_else(comm):
    with tw.Publisher(comm) as publisher:
        weights = tw.Subscriber(comm, 0)
        publisher.publish(version(1))
        got = weights.recv()
        publisher.publish(version(2))
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.read(wait, 1)
                assert number_of(got) == 1 and versions_kept() == {pages_of(got["last"])}
                for call in (weights.recv, lambda: publisher.publish(0)):
                    with pytest.raises(tw.ClosedError, match="parent process"):
                        call()
                publisher.close()
                del publisher, weights
                os._exit(0)
            finally:
                os._exit(1)
        del got
        for number in range(3, 9):
            publisher.publish(version(number))
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0
        assert number_of(weights.recv()) == 8


@ranks(2, paths=SHM)
def test_a_version_is_freed_when_it_is_neither_the_newest_nor_held(comm):
    if comm.rank == 0:
        with tw.Publisher(comm) as weights:
            for number in range(1, 21):
                weights.publish(version(number, number * MIB // 8))
                assert len(versions_kept()) <= 3
                comm.recv(1)
            wait_until(lambda: len(versions_kept()) == 1)
        wait_until(lambda: not versions_kept())
        return comm.barrier()
    weights = tw.Subscriber(comm, 0)
    for _ in range(20):
        got = weights.recv()
        assert len(versions_kept()) == 1
        comm.send(None, 0)
    comm.barrier()
    assert number_of(got) == 20
    del got
    assert not versions_kept()


@pytest.mark.parametrize("short", [0, 1])
@ranks(2, paths=SHM)
def test_a_version_is_copied_where_descriptors_run_short(comm, short):
    before = limit_descriptors(spare=100)
    if comm.rank == short:
        use_up_descriptors()
    weights = tw.Publisher(comm) if comm.rank == 0 else tw.Subscriber(comm, 0)
    for number in (1, 2):
        comm.barrier()
        if comm.rank == 0:
            weights.publish(version(number))
        else:
            assert number_of(weights.recv()) == number
    weights.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, before)
