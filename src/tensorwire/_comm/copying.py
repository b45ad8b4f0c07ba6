"""Copying a value within this process."""

from typing import Any

from tensorwire._comm.communicator import Communicator
from tensorwire._values.arrays import copy_of
from tensorwire._values.trees import map_leaves


def copy_tree(value: object, comm: Communicator | None = None, out: Any = None) -> Any:
    """A value that shares no array's memory with this one.

    With `comm`, the copy is a message to oneself. So it is checked as by `send`, and arrives in
    recycled memory, or in `out` as by `recv_into`. Without, nothing is checked: that is for a value
    that has travelled already.
    """
    if comm is None:
        if out is not None:
            raise TypeError("copying into out needs a communicator")
        return map_leaves(lambda _, leaf: copy_of(leaf), value)
    # A copy that fails may leave its message behind, so its group is not used again.
    alone, comm._copier = comm._copier, None
    if alone is None:
        alone = comm.group([comm.rank], "tensorwire copy")
    try:
        if out is None:
            out = alone.sendrecv(value, 0, 0, timeout=None)
        else:
            # The second receive takes a message that does not fit, so that the send can end.
            filling, otherwise = alone.irecv_into(out, 0), alone.irecv(0)
            alone.send(value, 0, timeout=None)
            otherwise.cancel()
            filling.wait(None)
    except BaseException:
        alone.abort()
        raise
    comm._copier = alone
    return out
