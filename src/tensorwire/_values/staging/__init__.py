"""Arrays on a GPU. The native module takes these functions as hooks.

The engine never sees a GPU's memory. It works on a mirror of each such array, in ordinary host
memory, and one thread copies between the two in pieces, through pinned buffers.
"""

from tensorwire._values.staging.landing import placement
from tensorwire._values.staging.operations import begin, download

__all__ = ["begin", "download", "placement"]
