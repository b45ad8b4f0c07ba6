"""What every store offers, and the store that needs nothing else."""

from abc import ABC, abstractmethod
from typing import Self

from tensorwire._base.arguments import checked_integer
from tensorwire._base.errors import Error
from tensorwire._bootstrap.net.hosts import checked_host


class UnavailableError(Error):
    """The store cannot be reached now. A join keeps trying until its timeout."""


class DeniedError(UnavailableError):
    """Something answers at the store's address but will not serve us. A join soon gives up."""


class Store(ABC):
    """Text keys and `bytes` values. Any thread may use a store."""

    host: str | None = None
    """Where the store is served. The route to it chooses the interface that a rank uses."""

    def set(self, key: str, value: bytes) -> None:
        """Store `value`, replacing what `key` held. Readers see one or the other, whole."""
        if not isinstance(value, bytes | bytearray | memoryview):
            raise TypeError(f"a store's values are bytes, not {type(value).__name__}")
        self._set(_checked(key), bytes(value))

    def get(self, key: str) -> bytes | None:
        """Return what `key` holds, or `None` if it was never set."""
        return self._get(_checked(key))

    def close(self) -> None:  # noqa: B027  (most stores hold nothing open)
        """Release connections and stop serving."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _set(self, key: str, value: bytes) -> None: ...

    @abstractmethod
    def _get(self, key: str) -> bytes | None: ...


def _checked(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a store's keys are str, not {type(key).__name__}")
    return key


def checked_endpoint(host: str, port: int, lowest_port: int = 1) -> tuple[str, int]:
    if not isinstance(host, str):
        raise TypeError(f"a store's host must be a str, not {type(host).__name__}")
    return checked_host(host), checked_integer("a store's port", port, lowest_port, 65535)


class MemoryStore(Store):
    """A store for ranks that are threads of one process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def _set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def _get(self, key: str) -> bytes | None:
        return self._values.get(key)
