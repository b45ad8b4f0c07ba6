"""Sizes on both sides of every threshold, and the route that each takes."""

import ctypes
import errno
import mmap
import os
import platform
import struct

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import KIB, LARGE, MIB, NO_BUDGET, counter, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import _core

# Some thresholds count the header as well, so one size lies well below each power of two.
SIZES = [(1 << bits) + step for bits in range(9, 24) for step in (-128, -1, 0, 1)]
SIZES = sorted([0, 1, 63, 64, 65, *SIZES, 3 * MIB + 7, 16 * MIB + 1])
ROUTES = ("streamed", "copied_directly", "copied_from_view", "handed_off")


def guarded(nbytes):
    """A buffer at an odd address, and a check that nothing beside it was written."""
    whole = np.zeros(nbytes + 130, np.uint8)
    return whole[65:-65], lambda: not whole[:65].any() and not whole[-65:].any()


def sweep(comm, timing="receive first", sizes=SIZES):
    for nbytes in sizes:
        for into in (True, False):
            sender = (nbytes + into) % 2
            if comm.rank == sender:
                if timing == "receive first":
                    comm.side.hear(1 - sender)
                comm.send(pattern(nbytes, nbytes), 1 - sender)
                if timing == "taken in":
                    comm.send(None, 1 - sender, 1)
                continue
            if timing == "send first":
                wait_until(comm.probe)
            elif timing == "taken in":
                comm.recv(sender, 1)
            out, intact = guarded(nbytes)
            request = comm.irecv_into(out, sender) if into else comm.irecv(sender)
            if timing == "receive first":
                comm.side.tell(sender)
            result = request.wait()
            assert is_pattern(out if into else result, nbytes, nbytes) and intact(), (nbytes, into)


def routes_taken(comm):
    return {route for route in ROUTES if counter(comm, route, 1 - comm.rank)}


def kernel_allows_attach(side):
    mark = pattern(16)
    side.tell(1 - side.rank, mark.ctypes.data)
    allowed = _core.can_reach(side.pids[1 - side.rank], side.hear(1 - side.rank), mark.tobytes())
    side.meet()
    return allowed


def forbid_attach():
    """Make process_vm_readv and process_vm_writev fail in all threads, as containers do."""
    seccomp, read, write = {"x86_64": (317, 310, 311), "aarch64": (277, 270, 271)}[
        platform.machine()
    ]
    load, jump_if_equal, give, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.EPERM
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 2, 0, read),
        (jump_if_equal, 1, 0, write),
        (give, 0, 0, allow),
        (give, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, word = ctypes.CDLL(None), ctypes.c_long
    no_new_privileges, set_filter, all_threads = 38, 1, 1
    assert libc.prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert libc.syscall(word(seccomp), word(set_filter), word(all_threads), program) == 0
    mark = pattern(16)
    assert not _core.can_reach(os.getpid(), mark.ctypes.data, mark.tobytes())


@pytest.mark.parametrize("timing", ["receive first", "send first", "taken in"])
@ranks(2)
def test_every_size_arrives_whole(comm, timing):
    sweep(comm, timing)
    assert (counter(comm, "taken_in", 1 - comm.rank) > 0) == (timing == "taken in")


@ranks(2)
def test_each_path_takes_its_own_route(comm):
    direct = kernel_allows_attach(comm.side) and comm.side.path == "shm"
    sweep(comm, sizes=[2 * LARGE])
    assert routes_taken(comm) == {"copied_directly" if direct else "streamed"}


@pytest.mark.parametrize("who", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("when", ["before init", "after init"])
@ranks(2, paths=["shm"], joins=False)
def test_forbidden_attach_falls_back_to_the_ring(side, when, who):
    if when == "before init" and side.rank in who:
        forbid_attach()
    with side.join() as comm:
        if when == "after init" and side.rank in who:
            forbid_attach()
        side.meet()
        # Many at once, so that the first refusal finds other transfers under way.
        outs = [np.zeros(LARGE, np.uint8) for _ in range(6)]
        requests = [comm.irecv_into(out) for out in outs]
        requests += [comm.isend(pattern(LARGE, seed), 1 - comm.rank) for seed in range(6)]
        tw.wait_all(requests)
        assert all(is_pattern(out, LARGE, seed) for seed, out in enumerate(outs))
        sweep(comm, sizes=[n for n in SIZES if 8 * KIB < n < 3 * MIB])
        assert comm.transport(1 - comm.rank) == "shm"
        if len(who) == 2:
            assert routes_taken(comm) == {"streamed"}
        side.meet()


@ranks(1)
def test_every_size_arrives_at_oneself(comm):
    for nbytes in SIZES:
        comm.send(pattern(nbytes, nbytes), 0)
        assert is_pattern(comm.recv(0), nbytes, nbytes)
        out, intact = guarded(nbytes)
        request = comm.irecv_into(out)
        comm.send(pattern(nbytes, 1), 0)
        assert request.wait().nbytes == nbytes and is_pattern(out, nbytes, 1) and intact()


@ranks(2)
def test_strings_and_descriptions_of_every_size_arrive(comm):
    def values(nbytes):
        text = pattern(nbytes).tobytes()
        return [text, text.decode("latin-1"), {text: None}, [*range(nbytes // 64)]]

    for nbytes in (n for n in SIZES if n < 3 * MIB):
        for value in values(nbytes):
            assert comm.sendrecv(value, 1 - comm.rank, 1 - comm.rank) == value


@pytest.mark.parametrize(("leaves", "nbytes"), [(5000, 100), (1500, 17 * KIB), (40, 200 * KIB)])
@ranks(2)
def test_trees_of_many_leaves_arrive(comm, leaves, nbytes):
    whole = pattern(leaves * nbytes).reshape(leaves, nbytes)
    tree = {index: whole[index].copy() for index in range(leaves)}
    if comm.rank == 0:
        comm.send(tree, 1)
        comm.send(tree, 1)
        return
    out = {index: np.zeros(nbytes, np.uint8) for index in reversed(range(leaves))}
    comm.recv_into(out)
    for got in (out, comm.recv()):
        assert np.array_equal([got[index] for index in range(leaves)], whole)


@ranks(2, env=NO_BUDGET)
def test_more_offers_than_a_link_has_slots(comm):
    count, nbytes, withdrawn = 4500, 132 * KIB, 30  # The first few may be buffered.
    data = pattern(nbytes + count)
    if comm.rank == 0:
        sends = [comm.isend(data[n : n + nbytes], 1, n % 3) for n in range(count)]
        assert sends.pop().cancel() and sends.pop(withdrawn).cancel()
        comm.side.tell(1)
        tw.wait_all(sends)
        return
    comm.side.hear(0)
    out = np.empty(nbytes, np.uint8)
    order = [n for n in range(count - 1) if n % 3 == 0 and n != withdrawn]
    order += [n for n in range(count - 1) if n % 3]
    for n in order:
        assert comm.recv_into(out, 0, tw.ANY if n % 3 else 0).tag == n % 3
        assert np.array_equal(out, data[n : n + nbytes]), n


@ranks(2)
def test_a_large_transfer_into_a_posted_buffer_needs_no_second_copy(comm):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * KIB

    array = np.full(128 * MIB, comm.rank + 1, np.uint8)
    before = peak()
    request = comm.irecv_into(array, 0) if comm.rank == 1 else None
    comm.side.meet()
    request.wait() if request else comm.send(array, 1)
    assert peak() - before <= 16 * MIB
    assert array.max() == 1


@ranks(2, paths=["shm"])
def test_a_buffer_that_moves_to_huge_pages_keeps_its_neighbours(comm):
    nbytes, margin = 9 * MIB + 3, 3 * MIB + 5
    if comm.rank == 0:
        for seed in range(5):
            comm.send(pattern(nbytes, seed), 1)
        return
    # Unlike NumPy's own memory, this starts on small pages.
    whole = np.frombuffer(mmap.mmap(-1, nbytes + 2 * margin, mmap.MAP_PRIVATE), np.uint8)
    whole[:] = 7
    for seed in range(5):
        comm.recv_into(whole[margin:-margin])
        assert is_pattern(whole[margin:-margin], nbytes, seed)
        assert (whole[:margin] == 7).all() and (whole[-margin:] == 7).all()
