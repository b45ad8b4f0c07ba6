"""Python's own error for a lock that there is no memory for does not reach the caller."""

import contextlib
import ctypes
import threading

import pytest
from support.ranks import ranks
from support.services import clients, key_on
from support.shortage import out_of_memory

import tensorwire as tw
from tensorwire._base import locks

LOCK_BYTES = 4 * ctypes.sizeof(ctypes.c_long)  # a `sem_t`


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
