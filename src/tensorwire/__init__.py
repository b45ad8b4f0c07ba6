from tensorwire import stores
from tensorwire._launch import spawn

__all__ = ["spawn", "stores"]
