"""Stores that stand in front of another: a prefix, torch's, and a user's own object."""

import sys
from typing import Any

from tensorwire.stores._base import Store
from tensorwire.stores._served import ServedStore


class PrefixStore(Store):
    """Keeps its keys in `store` as `prefix/key`. Closing it leaves `store` open."""

    def __init__(self, prefix: str, store: object) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f"a prefix is a str, not {type(prefix).__name__}")
        self._prefix, self._store = prefix, as_store(store)
        self.host = self._store.host

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(f"{self._prefix}/{key}", value)

    def _get(self, key: str) -> bytes | None:
        return self._store.get(f"{self._prefix}/{key}")


class UserStore(Store):
    """Any object with `set` and `get`. If its `get` blocks for a missing key, so does ours."""

    def __init__(self, store: Any) -> None:
        if isinstance(store, type) or not all(
            callable(getattr(store, method, None)) for method in ("set", "get")
        ):
            raise TypeError(
                "a store is a URL or an object with set(key, value) and get(key), "
                f"not {type(store).__name__}"
            )
        self._store = store

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def _get(self, key: str) -> bytes | None:
        try:
            value = self._store.get(key)
        except (KeyError, TimeoutError):
            return None
        if value is None:
            return None
        if isinstance(value, str):
            return value.encode()
        if not isinstance(value, bytes | bytearray | memoryview):
            raise TypeError(f"the store's get() returned {type(value).__name__}, not bytes")
        return bytes(value)


class TorchStore(UserStore):
    """A `torch.distributed.Store`. `tw.init` wraps one by itself."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.host = getattr(store, "host", None)
        self.served_port = getattr(store, "port", None)
        # A subclass written in Python may have nothing but set and get.
        self._can_check = type(store).__module__.startswith("torch.") or any(
            "check" in vars(kind)
            for kind in type(store).__mro__
            if not kind.__module__.startswith("torch.")
        )

    def _get(self, key: str) -> bytes | None:
        # torch's get blocks, and meanwhile locks everyone else out of the connection.
        if self._can_check and not self._store.check([key]):
            return None
        return super()._get(key)


def _without_prefixes(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store._store
    return store


def torch_store_under(store: Store) -> TorchStore | None:
    store = _without_prefixes(store)
    return store if isinstance(store, TorchStore) else None


def served_store_under(store: Store) -> ServedStore | None:
    store = _without_prefixes(store)
    return store if isinstance(store, ServedStore) else None


def as_store(store: object) -> Store:
    """A `Store` for a torch store, or for an object with `set` and `get`. Else `TypeError`."""
    if isinstance(store, Store):
        return store
    if isinstance(store, getattr(sys.modules.get("torch.distributed"), "Store", ())):
        return TorchStore(store)
    return UserStore(store)
