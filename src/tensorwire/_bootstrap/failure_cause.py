"""Lets our launcher tell the rank that failed from those that failed because of it.

A rank that raises closes its communicator first and exits later, so its peers often exit before it.
"""

import contextlib
import os
import socket
import sys

from tensorwire._base import settings, sha256
from tensorwire._base.errors import PeerLostError


def mailbox(job: str) -> str:
    # Any user can list these names, and the job's id would let them take its store's name first.
    return f"\0tensorwire-launcher-{sha256.digest(os.fsencode(job)).hex()[:32]}"


def excuse(job: str, rank: str) -> bytes:
    """What a rank posts. Anyone can write to the mailbox, but only ranks know the job's id."""
    return sha256.digest(os.fsencode(f"{job} {rank}"))


def is_peer_loss(error: BaseException | None) -> bool:
    for _ in range(100):  # Chains of exceptions can be cyclic.
        if error is None or isinstance(error, PeerLostError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, PeerLostError)


def excuse_if_peer_was_lost() -> None:
    """Tell the launcher if the exception now being handled, or ending us, is a lost peer."""
    job = settings.JOB.read()
    if job and is_peer_loss(sys.exception() or getattr(sys, "last_value", None)):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            sock.sendto(excuse(job, os.environ.get("RANK", "")), mailbox(job))
