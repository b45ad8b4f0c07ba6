"""A signal handler's exception leaves nothing open, wherever in `connect` or `listen` it lands."""

import gc
import os
import socket
import warnings

from support.children import DEADLINE
from support.interrupts import Interrupt
from support.ranks import ranks
from support.stars import listen

import tensorwire as tw

_HOLDERS = ("tensorwire", "contextlib", "socket")  # Other modules never have a descriptor of ours.


def interrupt_each_place(call, spared=()):
    """By place and not by number, since how often a call waits differs from run to run."""
    visited = set()

    def is_new(frame):
        if not frame.f_globals["__name__"].startswith(_HOLDERS):
            return False
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        place = tuple((id(one.f_code), one.f_lasti) for one in frames)
        if place in visited:
            return False
        visited.add(place)
        return not any(one.f_code in spared for one in frames)

    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    call().abort()
    gc.collect()
    gc.disable()
    before = set(os.listdir("/proc/self/fd"))
    while True:
        comm = kept = None
        with Interrupt(0, counted=is_new) as interrupt:
            try:
                comm = call()
            except KeyboardInterrupt as error:
                kept = error  # As an interactive session does.
                raise
        if comm is not None:
            comm.abort()
        del comm
        assert set(os.listdir("/proc/self/fd")) == before, (interrupt, kept)
        if not interrupt.fired:
            assert len(visited) > 100
            return


@ranks(2, paths=["shm", "tcp", "tls"], joins=False)
def test_an_interrupted_connect_leaves_no_descriptor_open(side):
    if side.rank == 0:
        with listen() as server:
            side.tell(1, server.address)
            side.hear(1)
        return
    address = side.hear(0)
    interrupt_each_place(lambda: tw.connect(address, timeout=DEADLINE))
    side.tell(0)


@ranks(1, paths=["shm"], env={"TENSORWIRE_STATUS": "off"}, joins=False)
def test_an_interrupted_listen_leaves_no_descriptor_open(side):
    # Python's own `socketpair` holds bare descriptors between its calls.
    interrupt_each_place(listen, spared=[socket.socketpair.__code__])
