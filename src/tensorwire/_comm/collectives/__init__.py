"""Collectives: Python lays out who sends what to whom, and the engine runs that without the GIL.

`Collectives` holds the communicator's public methods. Adapters that must fill their callers'
arrays take a call from `calls` and hand it to `comm._perform` (blocking) or `comm._begin`.
"""

from tensorwire._comm.collectives import calls
from tensorwire._comm.collectives.methods import Collectives

__all__ = ["Collectives", "calls"]
