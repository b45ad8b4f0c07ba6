"""Joining through the key-value store of Ray's head node, and what this process has joined."""

import contextlib

import ray
from ray.experimental import internal_kv

import tensorwire as tw
from tensorwire import stores
from tensorwire.lowlevel import new_lock

_NAMESPACE = b"tensorwire"
_INVITATION = "invitation"

_joined: list[tw.Communicator] = []
_joined_lock = new_lock()


class RayStore(stores.Store):
    """The keys of one join. One that needs an invitation ends when that is cleared."""

    def __init__(self, label: str, *, needs_invitation: bool = False) -> None:
        self._prefix = f"{len(label)}:{label}/"
        self._needs_invitation = needs_invitation
        self._written: set[bytes] = set()
        self.host = ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]")

    def invite(self) -> None:
        self.set(_INVITATION, b"open")

    def clear(self) -> None:
        """Delete every key, also those of an actor that died."""
        internal_kv._internal_kv_del(self._key(""), del_by_prefix=True, namespace=_NAMESPACE)

    def close(self) -> None:
        while self._written:
            internal_kv._internal_kv_del(self._written.pop(), namespace=_NAMESPACE)

    def _key(self, key: str) -> bytes:
        return (self._prefix + key).encode(errors="surrogatepass")

    def _set(self, key: str, value: bytes) -> None:
        self._written.add(self._key(key))
        internal_kv._internal_kv_put(self._key(key), value, namespace=_NAMESPACE)

    def _get(self, key: str) -> bytes | None:
        if self._needs_invitation and self._read(_INVITATION) is None:
            raise tw.Error("the caller of connect() gave up")
        return self._read(key)

    def _read(self, key: str) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(self._key(key), namespace=_NAMESPACE)
        return value


def join(
    store: RayStore, rank: int, size: int, name: str, timeout: float | None
) -> tw.Communicator:
    with contextlib.closing(store):
        comm = tw.init(rank, size, store, name=name, timeout=timeout)
    with _joined_lock:
        _joined[:] = [*joined(), comm]
    return comm


def joined() -> list[tw.Communicator]:
    """The open communicators of this process that met through Ray, oldest first."""
    return [comm for comm in _joined if not comm.closed]
