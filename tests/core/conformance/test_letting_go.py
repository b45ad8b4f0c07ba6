"""What a request holds is freed, and a value that finds no memory is not."""

import asyncio
import contextlib
import gc
import sys
import sysconfig
import threading
import weakref

import numpy as np
import psutil
import pytest
from support.children import DEADLINE
from support.ranks import LARGE, MIB, NO_BUDGET, is_pattern, pattern, ranks

import tensorwire as tw

frees_on_any_thread = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="free-threaded Python leaves an object for the thread that made it to free",
)


class Tagged(np.ndarray):
    """An array that takes attributes."""


@ranks(2)
def test_a_cycle_through_a_request_is_collected_once_it_has_finished(comm):
    x = np.ones(4).view(Tagged)
    if comm.rank == 1:
        comm.side.hear(0)
    x.work = comm.iall_reduce(x)
    request, alive = weakref.ref(x.work), weakref.ref(x)
    del x
    if comm.rank == 0:
        gc.collect()
        assert alive().work is request()
        comm.side.tell(1)
    while (running := request()) is not None and not running.done():
        pass
    del running
    gc.collect()
    assert alive() is None and request() is None

    comm.send([], comm.rank)
    holder = comm.irecv(comm.rank)
    holder.wait().append(holder)
    request = weakref.ref(holder)
    del holder
    gc.collect()
    assert request() is None


@frees_on_any_thread
@ranks(2, env=NO_BUDGET)
def test_a_finished_send_lets_go_of_its_array_while_the_program_waits_elsewhere(comm):
    for _ in range(3):
        if comm.rank == 1:
            comm.side.hear(0)
            assert is_pattern(comm.recv(), LARGE)
            continue
        array, freed = pattern(LARGE), threading.Event()
        weakref.finalize(array, freed.set)
        request = comm.isend(array, 1)
        del array
        assert not freed.is_set()
        comm.side.tell(1)
        assert freed.wait(DEADLINE / 3) and request.done()


@frees_on_any_thread
@ranks(2, env=NO_BUDGET, paths=["shm"])
def test_the_finalizer_of_a_sent_array_may_close_the_communicator(comm):
    if comm.rank == 1:
        comm.side.hear(0)
        return comm.recv()
    array, closed = pattern(LARGE), threading.Event()
    weakref.finalize(array, lambda: (comm.close(), closed.set()))
    comm.isend(array, 1)
    del array
    comm.side.tell(1)
    assert closed.wait(DEADLINE / 3)


@contextlib.contextmanager
def memory_error_with(spare_bytes):
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_AS)
    with pytest.raises(MemoryError):
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + spare_bytes, limits[1]))
        try:
            yield
        finally:
            process.rlimit(psutil.RLIMIT_AS, limits)


@ranks(2)
def test_a_value_that_there_is_no_memory_to_build_stays(comm):
    nbytes = 80 * MIB  # More than malloc can have in reserve.
    if comm.rank == 0:
        comm.send(bytes(nbytes), 1)
        return comm.send("second", 1)

    async def awaited():
        await comm.irecv()

    request = comm.irecv()
    tw.wait_any([request])
    with memory_error_with(16 * MIB):
        request.wait()
    del request
    for receive in (
        comm.recv,
        comm.recv_from,
        lambda: comm.sendrecv(None, 1, 0),
        lambda: comm.irecv().wait(),
        lambda: asyncio.run(awaited()),
    ):
        with memory_error_with(16 * MIB):
            receive()
        assert comm.probe(0).nbytes == nbytes
    request = comm.irecv(0)
    with memory_error_with(16 * MIB):
        request.wait()
    assert comm.recv(0) == "second" and request.wait() == bytes(nbytes)


@ranks(1, paths=["shm"])
def test_an_error_that_interrupts_building_a_value_does_not_drop_it(comm):
    def interrupt(frame, event, _):
        if event == "call":
            raise ValueError("as from a signal handler")  # This also ends the tracing.

    comm.send(np.zeros(2, "M8[s]"), 0)  # Python code builds this dtype.
    with pytest.raises(ValueError, match="signal handler"):
        sys.settrace(interrupt)
        comm.recv()
    assert comm.recv(timeout=0).dtype == "M8[s]"
