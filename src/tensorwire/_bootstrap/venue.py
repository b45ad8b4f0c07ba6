"""Where a job meets, and on what terms."""

from dataclasses import dataclass

from tensorwire._bootstrap import launchers
from tensorwire._bootstrap.interfaces import Interfaces
from tensorwire._bootstrap.secret import Secret, secret_for
from tensorwire.stores._base import Store
from tensorwire.stores._urls import open_url
from tensorwire.stores._wrappers import as_store

_NAME_LIMIT = 1024


@dataclass(frozen=True)
class Venue:
    name: str
    transport: str
    store: Store
    owns_store: bool
    interfaces: Interfaces
    secret: Secret
    published: str = ""
    """The secret that the job keeps in the store, if it has none of its own."""

    @classmethod
    def find(
        cls,
        store: object | None,
        name: str,
        transport: str,
        interface: str | None = None,
        *,
        size: int = 0,
        may_serve: bool = False,
    ) -> "Venue":
        """`size` is that of a job which is about to begin."""
        named = named_store(store, may_serve=may_serve)
        interfaces = Interfaces(interface)
        chosen = named or launchers.find_store(name, may_serve=may_serve)
        interfaces.store_host = chosen.host
        interfaces.reserved_ports = {getattr(chosen, "port", None), launchers.master_if_valid()[1]}
        is_ours = store is None or isinstance(store, str)
        return cls(name, transport, chosen, is_ours, interfaces, secret_for(chosen, size))

    @property
    def secrets(self) -> list[bytes]:
        return self.secret.choices(self.published)

    def close(self) -> None:
        if self.owns_store:
            self.store.close()


def named_store(store: object | None, *, may_serve: bool) -> Store | None:
    if store is None:
        return None
    return open_url(store, may_serve=may_serve) if isinstance(store, str) else as_store(store)


def check_options(name: str, transport: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if len(name) > _NAME_LIMIT:
        raise ValueError(f"name has {len(name)} characters; the limit is {_NAME_LIMIT}")
    if transport not in ("auto", "tcp"):
        raise ValueError(f"transport must be 'auto' or 'tcp', not {transport!r}")
