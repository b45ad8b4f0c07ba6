"""The libraries that we stand in for close their connections when their handle is dropped."""

import weakref

from tensorwire._base import lifetime
from tensorwire._comm.communicator import Communicator


def close_when_dropped(owner: object, comm: Communicator) -> None:
    # At exit the library closes all communicators together, which cannot deadlock.
    weakref.finalize(owner, lifetime.close_without_waiting, comm).atexit = False
