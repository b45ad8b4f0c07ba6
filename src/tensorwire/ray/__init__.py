"""tensorwire between Ray actors.

    tensorwire.ray.connect(actors)          # on the driver
    comm = tensorwire.ray.communicator()    # in an actor

Importing this also registers "tensorwire" as a `ray.util.collective` backend and, if torch is
installed, as a tensor transport.
"""

from tensorwire.lowlevel import require

require("ray", "ray", __name__)

from tensorwire.ray import _backend, _membership, _seats, _transport  # noqa: E402
from tensorwire.ray._actors import Group, connect  # noqa: E402
from tensorwire.ray._membership import communicator  # noqa: E402

__all__ = ["Group", "communicator", "connect"]

# An actor unpickles these on several threads at once. Importing a submodule locks it and then its
# package, while this file does the reverse, so pickles must name the package alone.
for _pickled in (
    Group,
    communicator,
    connect,
    _backend.CollectiveGroup,
    _membership.join,
    _membership.leave,
    _seats.Seat,
    _transport.Location,
    _transport.Transport,
):
    _pickled.__module__ = __name__
    globals()[_pickled.__name__] = _pickled

_backend.register()
_transport.register()
