"""pygloo's stores, in front of ours. Their data is a list of characters, one for each byte."""

import os
import socket
from collections.abc import Iterable
from typing import Any

import tensorwire as tw
from tensorwire import stores
from tensorwire.lowlevel import JOIN_KEYS, Deadline, as_store, new_lock

_GET_SECONDS = 30.0
_JOINING_KEYS = dict(zip(JOIN_KEYS, ["0", "rank_0"], strict=True))


class Store:
    """The base of the stores. As in pygloo, a key is set once and `get` waits for it."""

    def __init__(self, backing: stores.Store) -> None:
        self._backing = backing
        self._lock = new_lock()

    def set(self, key: str, data: Iterable[str] | bytes) -> None:
        """Store bytes, or a character for each byte. A key that is set raises `RuntimeError`."""
        value = data if isinstance(data, bytes) else "".join(data).encode("latin-1")
        if not self._add(key, value):
            raise tw.Error(f"the key {key!r} is already set")

    def get(self, key: str) -> list[str]:
        """Wait up to 30 s for the key, and return a character for each of its bytes."""
        deadline = Deadline(_GET_SECONDS)
        while (value := self._backing.get(key)) is None:
            if deadline.has_passed():
                raise tw.TimeoutError(f"nobody set the key {key!r} within {_GET_SECONDS:g} s")
            deadline.pause(0.2)
        return list(value.decode("latin-1"))

    def _add(self, key: str, value: bytes) -> bool:
        with self._lock:
            if is_new := self._backing.get(key) is None:
                self._backing.set(key, value)
            return is_new


class HashStore(Store):
    """For ranks that are threads of one process."""

    def __init__(self) -> None:
        super().__init__(stores.MemoryStore())


class FileStore(Store):
    """One file for each key, in the directory `path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(stores.FileStore(path))


class PrefixStore(Store):
    """Keeps its keys in `store` as `prefix/key`."""

    def __init__(self, prefix: str, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"expected a pygloo.rendezvous store, not {type(store).__name__}")
        super().__init__(stores.PrefixStore(prefix, store._backing))
        self._prefix, self._inner = prefix, store

    def _add(self, key: str, value: bytes) -> bool:
        return self._inner._add(f"{self._prefix}/{key}", value)


class _Redis(stores.Store):
    def __init__(self, host: str, port: int) -> None:
        self.store = stores.RedisStore(host, port)
        self.host, self._place = host, (host, port)

    def log_in(self, password: str) -> None:
        """In place, since a prefix store may already hold this one."""
        trial = stores.RedisStore(*self._place, password=password)
        trial.get("")
        self.store.close()
        self.store = trial

    def _set(self, key: str, value: bytes) -> None:
        self.store.set(key, value)

    def _get(self, key: str) -> bytes | None:
        return self.store.get(key)


class RedisStore(Store):
    """A store in a Redis server. It needs the `redis` extra."""

    def __init__(self, host: str, port: int) -> None:
        self._redis = _Redis(host, port)
        super().__init__(self._redis)

    def authorize(self, password: str) -> None:
        """Log in to the server."""
        self._redis.log_in(password)

    def delKey(self, key: str) -> None:
        """Remove the key, if it is there."""
        self._redis.store.delete(key)

    def delKeys(self, keys: Iterable[str]) -> None:
        """Remove each of the keys that is there."""
        for key in _listed(keys):
            self.delKey(key)

    def _add(self, key: str, value: bytes) -> bool:
        return self._redis.store.set_if_missing(key, value)


class _WaitingStore:
    def __init__(self, store: Any) -> None:
        self._store, self.set = store, as_store(store).set

    def get(self, key: str) -> Any:
        # pygloo never asks for a key without waiting for it, so `get` need not expect that.
        self._store.wait([key])
        return self._store.get(key)


class CustomStore(Store):
    """In front of an object with `set(key, bytes)`, `get(key)`, `wait(keys)`, `del_keys(keys)`."""

    def __init__(self, store: Any) -> None:
        super().__init__(as_store(_WaitingStore(store)))
        self._object = store

    def delKeys(self, keys: Iterable[str]) -> None:
        """Pass the keys to the object's `del_keys`."""
        self._object.del_keys(_listed(keys))

    def _add(self, key: str, value: bytes) -> bool:
        self._backing.set(key, value)
        return True


def _listed(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError("delKeys takes a list of keys, not one str")
    return list(keys)


class JoinStore(stores.Store):
    """Makes a join write exactly pygloo's keys, `rank_{i}` and `{i}`, which users then delete."""

    def __init__(self, store: Store, rank: int) -> None:
        self._store, self.host = store._backing, store._backing.host
        self._store.set(f"rank_{rank}", socket.gethostname().encode())
        self._store.set(str(rank), b"-")

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(_JOINING_KEYS[key.rpartition("/")[2]], value)

    def _get(self, key: str) -> bytes | None:
        return self._store.get(_JOINING_KEYS[key.rpartition("/")[2]])
