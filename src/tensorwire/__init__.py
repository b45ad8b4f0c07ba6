"""Send and receive tensors between processes and hosts.

with tensorwire.init() as comm:  # tensorwire run -n 2 app.py
    if comm.rank == 0:
        comm.send({"step": 7, "acts": numpy.ones((8, 512), "f4")}, 1)
    else:
        batch = comm.recv(0)
"""

from tensorwire import _core, stores
from tensorwire._base import gil as _gil
from tensorwire._base.errors import ClosedError, Error, MismatchError, PeerLostError, TimeoutError
from tensorwire._base.sentinels import ANY
from tensorwire._comm import hooks as _hooks
from tensorwire._comm.communicator import Communicator
from tensorwire._comm.job import init, join
from tensorwire._comm.star import ClientCommunicator, ServerCommunicator, aconnect, connect, listen
from tensorwire._core import Request, Status, wait_all, wait_any
from tensorwire._tools.launch.spawning import spawn
from tensorwire._values.allocation import empty
from tensorwire._values.registry import Unregistered, as_unregistered, register
from tensorwire._values.taking import take

# isort: split
# The patterns are built on the names above.
from tensorwire import codecs, lowlevel
from tensorwire.channel import Channel, Merge, merge
from tensorwire.publishing import Publisher, Subscriber

_gil.require()
_core.set_hooks(_hooks)

__version__ = "0.1.0"

__all__ = [
    "ANY",
    "Channel",
    "ClientCommunicator",
    "ClosedError",
    "Communicator",
    "Error",
    "Merge",
    "MismatchError",
    "PeerLostError",
    "Publisher",
    "Request",
    "ServerCommunicator",
    "Status",
    "Subscriber",
    "TimeoutError",
    "Unregistered",
    "aconnect",
    "as_unregistered",
    "codecs",
    "connect",
    "empty",
    "init",
    "join",
    "listen",
    "lowlevel",
    "merge",
    "register",
    "spawn",
    "stores",
    "take",
    "wait_all",
    "wait_any",
]
