"""pygloo's stores, in front of ours. Their data is a list of characters, one for each byte."""

import os
import socket
import time
from collections.abc import Iterable
from typing import Any

from tensorwire import stores
from tensorwire._base import locks
from tensorwire._base.errors import Error, TimeoutError
from tensorwire._bootstrap.peer_address import BLANK, KNOCK_KEY, LEADER_KEY
from tensorwire._bootstrap.store_worker import Backoff
from tensorwire.stores._wrappers import UserStore

_GET_SECONDS = 30.0
_JOINING_KEYS = {LEADER_KEY: "0", KNOCK_KEY: "rank_0"}


class Store:
    """The base of the stores. As in pygloo, a key is set once and `get` waits for it."""

    def __init__(self, backing: stores.Store) -> None:
        self._backing = backing
        self._lock = locks.new_lock()

    def set(self, key: str, data: Iterable[str] | bytes) -> None:
        value = data if isinstance(data, bytes) else "".join(data).encode("latin-1")
        if not self._add(key, value):
            raise Error(f"the key {key!r} is already set")

    def get(self, key: str) -> list[str]:
        deadline, backoff = time.monotonic() + _GET_SECONDS, Backoff()
        while (value := self._backing.get(key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"nobody set the key {key!r} within {_GET_SECONDS:g} s")
            time.sleep(backoff.seconds())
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


class _Redis(stores.RedisStore):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port)
        self._place = host, port

    def log_in(self, password: str) -> None:
        """In place, since a prefix store may already hold this one."""
        trial = stores.RedisStore(*self._place, password=password)
        trial.get("")
        self.close()
        self._client = trial._client

    def add(self, key: str, value: bytes) -> bool:
        return bool(self._call(self._client.setnx, key, value))

    def delete(self, key: str) -> None:
        self._call(self._client.delete, key)


class RedisStore(Store):
    """Needs the `redis` extra."""

    def __init__(self, host: str, port: int) -> None:
        self._redis = _Redis(host, port)
        super().__init__(self._redis)

    def authorize(self, password: str) -> None:
        self._redis.log_in(password)

    def delKey(self, key: str) -> None:
        self._redis.delete(key)

    def delKeys(self, keys: Iterable[str]) -> None:
        for key in _listed(keys):
            self.delKey(key)

    def _add(self, key: str, value: bytes) -> bool:
        return self._redis.add(key, value)


class _WaitingStore(UserStore):
    def _get(self, key: str) -> bytes | None:
        # pygloo never asks for a key without waiting for it, so `get` need not expect that.
        self._store.wait([key])
        return super()._get(key)


class CustomStore(Store):
    """In front of an object with `set(key, bytes)`, `get(key)`, `wait(keys)`, `del_keys(keys)`."""

    def __init__(self, store: Any) -> None:
        super().__init__(_WaitingStore(store))
        self._object = store

    def delKeys(self, keys: Iterable[str]) -> None:
        self._object.del_keys(_listed(keys))

    def _add(self, key: str, value: bytes) -> bool:
        self._backing.set(key, value)
        return True


def _listed(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError("delKeys takes a list of keys, not one str")
    return list(keys)


class MeetingPlace(stores.Store):
    """Makes a join write exactly pygloo's keys, `rank_{i}` and `{i}`, which users then delete."""

    def __init__(self, store: Store, rank: int) -> None:
        self._store, self.host = store._backing, store._backing.host
        self._store.set(f"rank_{rank}", socket.gethostname().encode())
        self._store.set(str(rank), BLANK)

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(_JOINING_KEYS[key.rpartition("/")[2]], value)

    def _get(self, key: str) -> bytes | None:
        return self._store.get(_JOINING_KEYS[key.rpartition("/")[2]])
