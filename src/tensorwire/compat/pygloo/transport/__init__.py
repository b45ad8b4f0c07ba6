"""`pygloo.transport`. Its `tcp` and `uv` are the same here."""

from tensorwire.compat.pygloo.transport import tcp, uv
from tensorwire.compat.pygloo.transport.tcp import Device

__all__ = ["Device", "tcp", "uv"]
