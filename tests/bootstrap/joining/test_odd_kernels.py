"""Where gVisor differs from Linux, emulated."""

import os
import socket
import struct

import numpy as np
from support.children import DEADLINE
from support.ranks import MIB, in_thread, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import _core
from tensorwire._bootstrap import linking
from tensorwire._tools import doctor


def report_as_peer(pid):
    real = socket.socket.getsockopt

    def getsockopt(self, level, option, *rest):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_PEERCRED):
            return struct.pack("iII", pid, os.geteuid(), os.getegid())
        return real(self, level, option, *rest)

    socket.socket.getsockopt = getsockopt


def swap_large_arrays(comm):
    out = np.zeros(8 * MIB, np.uint8)
    request = comm.isend(pattern(out.size, comm.rank), (comm.rank + 1) % comm.size)
    comm.recv_into(out, (comm.rank - 1) % comm.size)
    request.wait()
    assert is_pattern(out, out.size, (comm.rank - 1) % comm.size)


@ranks(2, paths=["shm"], joins=False)
def test_a_kernel_that_names_us_as_the_peer_costs_only_speed(side):
    report_as_peer(os.getpid())
    with side.join() as comm:
        swap_large_arrays(comm)
        finding = doctor._try_cross_memory(comm)
        assert finding.verdict == "no" and "wrong process id" in finding.detail


@ranks(3, paths=["shm"], joins=False)
def test_a_kernel_that_names_another_rank_as_the_peer_costs_only_speed(side):
    report_as_peer(side.pids[(side.rank + 1) % 3])
    with side.join() as comm:
        swap_large_arrays(comm)
        assert comm._world.links.reached == {(side.rank + 1) % 3}
        side.meet()


@ranks(1, paths=["shm"], joins=False)
def test_a_probe_is_found_neither_in_a_copy_nor_in_a_forked_child(side):
    probe = linking.new_probe()
    address, expected, copy = probe.ctypes.data, probe.tobytes(), probe.copy()
    assert linking.finds_probe(os.getpid(), address, expected)
    assert not linking.finds_probe(os.getpid(), copy.ctypes.data, expected)
    if not (child := os.fork()):
        os._exit(_core.can_reach(os.getpid(), address, expected))
    assert os.waitpid(child, 0)[1] == 0


def test_ranks_that_are_threads_copy_directly():
    store = tw.stores.MemoryStore()

    def rank(number):
        with tw.init(number, 2, store, timeout=DEADLINE) as comm:
            swap_large_arrays(comm)
            return comm._world.links.reached

    assert [one.result(DEADLINE) for one in (in_thread(rank, 0), in_thread(rank, 1))] == [{1}, {0}]


@ranks(2, paths=["shm", "tcp"], joins=False)
def test_closing_does_not_rely_on_shutting_a_listener_down(side):
    real = socket.socket.shutdown

    def shutdown(self, how):
        if not self.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            real(self, how)

    socket.socket.shutdown = shutdown
    with side.join() as comm, tw.stores.TCPStore("127.0.0.1", 0, serve=True):
        comm.barrier()
    assert comm.closed
