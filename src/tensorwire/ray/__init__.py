"""tensorwire between Ray actors.

    tensorwire.ray.connect(actors)          # on the driver
    comm = tensorwire.ray.communicator()    # in an actor

Importing this also registers "tensorwire" as a `ray.util.collective` backend and, if torch is
installed, as a tensor transport.
"""

from tensorwire.lowlevel import require

require("ray", "ray", __name__)

from tensorwire.ray import _backend, _transport  # noqa: E402
from tensorwire.ray._actors import Group, connect  # noqa: E402
from tensorwire.ray._membership import communicator  # noqa: E402

__all__ = ["Group", "communicator", "connect"]

_backend.register()
_transport.register()
