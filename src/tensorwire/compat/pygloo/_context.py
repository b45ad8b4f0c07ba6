"""A context is a communicator, once it is connected."""

import operator
from datetime import timedelta

import tensorwire as tw
from tensorwire.compat.pygloo._stores import JoinStore, Store
from tensorwire.compat.pygloo.transport import Device
from tensorwire.lowlevel import Fit, close_when_dropped, init_on, new_lock, set_fit

# Each tag has its own order of collectives. Tags share a prime number of groups, so that a
# program which uses its step as the tag does not grow for ever.
_COLLECTIVE_GROUPS = 1021


class Context:
    """One rank of `size`. Call `connectFullMesh` before any message or collective."""

    def __init__(self, rank: int, size: int, base: int = 2) -> None:
        self.rank, self.size, self.base = map(operator.index, (rank, size, base))
        if not 0 <= rank < size:
            raise tw.Error(f"a context's rank must be from 0 to size - 1, not {rank} of {size}")
        self._seconds: float | None = 30.0
        self._comm: tw.Communicator | None = None
        self._device: Device | None = None
        self._groups: list[tw.Communicator | None] = []
        self._slot = 0
        self._lock = new_lock()

    def connectFullMesh(self, store: Store, device: Device) -> None:
        """Meet the other ranks. Those on this host are reached through shared memory."""
        if not isinstance(store, Store) or not isinstance(device, Device):
            raise TypeError(
                "connectFullMesh takes a pygloo.rendezvous store and a pygloo.transport device, "
                f"not {type(store).__name__} and {type(device).__name__}"
            )
        if self._comm is not None and not self._comm.closed:
            raise tw.Error("this context is already connected")
        comm = init_on(
            device._addresses,
            self.rank,
            self.size,
            JoinStore(store, self.rank),
            name="pygloo",
            timeout=self._seconds,
        )
        set_fit(comm, Fit.AT_MOST, False)
        close_when_dropped(comm, self)
        # Every place is there already, so that storing a group cannot fail and lose it.
        self._groups = [None] * _COLLECTIVE_GROUPS
        self._comm, self._device = comm, device

    def getDevice(self) -> Device:
        """The device that `connectFullMesh` was given."""
        if self._device is None:
            raise tw.Error("this context has no device until connectFullMesh gives it one")
        return self._device

    def nextSlot(self, count: int = 1) -> int:
        """Reserve `count` numbers, and return the first."""
        if operator.index(count) < 1:
            raise tw.Error(f"nextSlot needs a positive count, not {count}")
        with self._lock:
            self._slot += count
            return self._slot - count

    def closeConnections(self) -> None:
        """Close, once the sends have reached their peers."""
        if self._comm is not None:
            self._comm.close()

    def setTimeout(self, timeout: float | timedelta) -> None:
        """Limit each later call, in milliseconds. Zero means no limit."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout / 1000
        if not seconds >= 0:
            raise tw.Error(f"a timeout must be zero or more, not {timeout!r}")
        self._seconds = seconds or None

    def getTimeout(self) -> int:
        """The timeout in milliseconds."""
        return round((self._seconds or 0) * 1000)

    def _connected(self) -> tw.Communicator:
        if self._comm is None:
            raise tw.Error(
                "this context is not connected: call connectFullMesh(store, device) first"
            )
        return self._comm

    def _group(self, tag: int) -> tw.Communicator:
        """The communicator for collectives with this tag."""
        if operator.index(tag) < 0:
            raise ValueError(f"a tag cannot be negative, but is {tag}")
        lane = tag % _COLLECTIVE_GROUPS
        comm = self._connected()
        if (group := self._groups[lane]) is None:
            with self._lock:
                if (group := self._groups[lane]) is None:
                    group = self._groups[lane] = comm.group(range(self.size), f"tag {lane}")
        return group
