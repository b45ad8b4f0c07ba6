"""A store in the key-value store of Ray's head node."""

import ray
from ray.experimental import internal_kv

import tensorwire as tw
from tensorwire import stores

_NAMESPACE = b"tensorwire"
_INVITATION = "invitation"


class RayStore(stores.Store):
    """The keys of one job. One that needs an invitation ends when that is cleared."""

    def __init__(self, label: str, *, needs_invitation: bool = False) -> None:
        self._prefix = f"{len(label)}:{label}/"
        self._needs_invitation = needs_invitation
        self._written: set[str] = set()
        self.host = ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]")

    def invite(self) -> None:
        self.set(_INVITATION, b"open")

    def is_inviting(self) -> bool:
        return self._read(_INVITATION) is not None

    def delete(self, key: str) -> None:
        internal_kv._internal_kv_del(self._key(key), namespace=_NAMESPACE)

    def clear(self) -> None:
        """Delete every key, also those of an actor that died."""
        self.delete(_INVITATION)  # First, so that whoever writes too late for the rest notices.
        internal_kv._internal_kv_del(self._key(""), del_by_prefix=True, namespace=_NAMESPACE)

    def close(self) -> None:
        while self._written:
            self.delete(self._written.pop())

    def _key(self, key: str) -> bytes:
        return (self._prefix + key).encode(errors="surrogatepass")

    def _set(self, key: str, value: bytes) -> None:
        self._written.add(key)
        internal_kv._internal_kv_put(self._key(key), value, namespace=_NAMESPACE)
        try:
            self._check_invitation()
        except tw.Error:
            self.delete(key)
            raise

    def _get(self, key: str) -> bytes | None:
        self._check_invitation()
        return self._read(key)

    def _check_invitation(self) -> None:
        if self._needs_invitation and not self.is_inviting():
            raise tw.Error("the caller of connect() gave up, or has closed the group")

    def _read(self, key: str) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(self._key(key), namespace=_NAMESPACE)
        return value


def values_of(key: str) -> list[bytes]:
    """What `key` holds in each store of the cluster that has it."""
    ending = f"/{key}".encode()
    keys = internal_kv._internal_kv_list(b"", namespace=_NAMESPACE)
    matches = (one for one in keys if one.endswith(ending))
    values = (internal_kv._internal_kv_get(one, namespace=_NAMESPACE) for one in matches)
    return [value for value in values if value is not None]
