"""Our locks under Ctrl-C, and when there is no memory for them."""

import contextlib
import ctypes
import sys
import threading

import pytest
from support.interrupts import every_interrupt
from support.ranks import in_thread, ranks
from support.services import clients, key_on
from support.shortage import out_of_memory

import tensorwire as tw
from tensorwire._base import locks

LOCK_BYTES = 4 * ctypes.sizeof(ctypes.c_long)  # a `sem_t`


@pytest.mark.parametrize("make", [locks.new_lock, locks.new_rlock])
def test_an_interrupt_at_any_place_leaves_no_lock_held(make):
    def use(lock):
        with lock:
            len(())

    for _ in range(100):  # Python specializes the code as it warms up.
        for interrupt in every_interrupt():
            lock = make()
            with interrupt:
                use(lock)
            assert repr(lock.acquire.__self__).startswith("<unlocked"), interrupt


@pytest.mark.parametrize("make", [locks.new_lock, locks.new_rlock])
def test_a_lock_serves_a_condition_and_keeps_other_threads_out(make):
    lock = make()
    with lock as is_held:
        assert is_held and not in_thread(lock.acquire, False).result()
        assert not threading.Condition(lock).wait(0)
    assert in_thread(lock.acquire, False).result()


@pytest.mark.skipif(sys.version_info >= (3, 13, 1), reason="a lock allocates nothing of its own")
@ranks(1, paths=["shm"])
def test_whatever_makes_a_lock_raises_memory_error(comm):
    event = threading.Event()
    for call in (
        locks.new_lock,
        locks.new_rlock,
        lambda: locks.allocating(event.wait, 0),
        lambda: locks.allocating(open, __file__, "rb", 2),
    ):
        with pytest.raises(MemoryError, match="for a lock"), out_of_memory(LOCK_BYTES):
            call()
    with pytest.raises(RuntimeError, match="unlocked"):
        locks.allocating(locks.new_lock().release)


@ranks(2, paths=["shm"])
def test_a_channel_that_gets_no_lock_can_be_made_later(comm):
    if comm.rank == 0:
        with pytest.raises(MemoryError), out_of_memory(LOCK_BYTES):
            tw.Channel(comm, 1)
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            channel.send("value")
        else:
            assert channel.recv() == "value"


@clients(1, servers=2)
def test_a_client_of_several_servers_goes_on(comm, client):
    values = {key_on(0, 2): 1, key_on(1, 2): 2}
    client.store_many(values)
    for call in client.get_many, client.store_many:
        with contextlib.suppress(MemoryError), out_of_memory(LOCK_BYTES):
            call(values)
        assert client.get_many([*values]) == values
