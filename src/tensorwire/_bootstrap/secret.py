"""Which secret a join asks for. docs/guides/security.md states the rule.

Our launchers make a secret for each job, which alone would keep two jobs from ever forming a group.
So beside it they leave a note by which it can be told from a secret that the user chose.
"""

import os
from dataclasses import dataclass, field

from tensorwire._base import settings, sha256
from tensorwire._bootstrap.net import sockets, tls
from tensorwire.stores._base import Store
from tensorwire.stores._wrappers import torch_store_under


@dataclass(frozen=True)
class Secret:
    value: bytes = field(repr=False)
    is_launchers: bool
    is_required: bool
    """If not, the secret that rank 0 keeps in the store serves as well."""
    encrypts: bool = False
    """Whether TCP is keyed from it. Then it is required, since no store can keep a key."""

    def choices(self, published: str) -> list[bytes]:
        """What this rank will prove and accept, given what rank 0 put in the store."""
        if self.is_required:
            return [self.value]
        # Ours stays good: a process that was handed it by other means takes it for the user's.
        return list(filter(None, [published.encode(), self.value])) or [b""]

    def to_publish(self) -> str:
        return "" if self.is_required else os.urandom(32).hex()

    def difference(self, published: str) -> str:
        """Why rank 0 refuses us, as far as we can know."""
        if self.is_launchers and self.encrypts:
            return "our launcher made this process's secret, and TENSORWIRE_ENCRYPT requires it"
        if self.is_launchers and self.is_required:
            return (
                "our launcher made this process's secret, and other jobs are let in only through "
                "a torch store, in a group other than the job's own"
            )
        if self.is_required:
            return "you set one for this process, but none for rank 0" if published else ""
        return "" if published else "rank 0 requires its own, and you set none for this process"


def launchers_note(secret: bytes, size: int, master_port: str) -> str:
    return f"{_fingerprint(secret)}:{size}:{master_port}"


def is_launchers(secret: bytes) -> bool:
    return settings.LAUNCH.read().startswith(f"{_fingerprint(secret)}:")


def secret_for(store: Store, size: int) -> Secret:
    value = settings.SECRET.read()
    if settings.ENCRYPT.read():
        tls.check_possible(value)
        return Secret(value, is_launchers(value), is_required=True, encrypts=True)
    if not is_launchers(value):
        return Secret(value, is_launchers=False, is_required=bool(value))
    torchs = torch_store_under(store)
    required = torchs is None or (
        settings.LAUNCH.read() == launchers_note(value, size, str(torchs.served_port))
        and _may_be_this_host(torchs.host or "")
    )
    return Secret(value, is_launchers=True, is_required=required)


def _may_be_this_host(host: str) -> bool:
    try:
        return sockets.is_this_host(host)
    except (OSError, ValueError):  # In doubt, the group stays closed.
        return True


def _fingerprint(secret: bytes) -> str:
    return sha256.digest(b"made by a launcher " + secret).hex()[:32]
