"""`pygloo.rendezvous`: the context, and the stores through which its ranks meet."""

from tensorwire.compat.pygloo._context import Context
from tensorwire.compat.pygloo._stores import (
    CustomStore,
    FileStore,
    HashStore,
    PrefixStore,
    RedisStore,
    Store,
)

__all__ = ["Context", "CustomStore", "FileStore", "HashStore", "PrefixStore", "RedisStore", "Store"]
