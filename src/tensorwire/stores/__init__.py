"""Key-value stores through which ranks find each other.

`tw.init` takes any of these, a URL, a `torch.distributed.Store`, or an object of your own with
`set(str, bytes)` and `get(str)`.
"""

from tensorwire.stores._base import MemoryStore, Store
from tensorwire.stores._file import FileStore
from tensorwire.stores._redis import RedisStore
from tensorwire.stores._tcp import TCPStore
from tensorwire.stores._wrappers import PrefixStore, TorchStore

__all__ = [
    "FileStore",
    "MemoryStore",
    "PrefixStore",
    "RedisStore",
    "Store",
    "TCPStore",
    "TorchStore",
]
