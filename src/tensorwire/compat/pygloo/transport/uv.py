"""`pygloo.transport.uv`, which is `tcp` under another name."""

from tensorwire.compat.pygloo.transport.tcp import CreateDevice, Device, attr

__all__ = ["CreateDevice", "Device", "attr"]
