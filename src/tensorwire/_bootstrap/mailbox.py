"""Notes from a job's processes to our launcher's supervisor."""

import contextlib
import hmac
import os
import socket
from enum import Enum

from tensorwire._base import settings, sha256

NOTE_LIMIT = 128
"""No note has more bytes."""

_SIGNATURE_BYTES = 32


class Subject(Enum):
    LOST_A_PEER = b"L"
    IS_A_MEMBER = b"M"
    DROPPED_A_MEMBER = b"D"


def address(job: str) -> str:
    # Any user can list these names, and the job's id would let them take its store's name first.
    return f"\0tensorwire-launcher-{sha256.digest(os.fsencode(job)).hex()[:32]}"


def post(subject: Subject, *, insist: bool = False) -> None:
    """Do nothing without a launcher. A full mailbox gets a second, or with `insist` any time."""
    job, sender = settings.JOB.read(), settings.INCARNATION.read()
    if not job or not sender:
        return
    with (
        contextlib.suppress(OSError, MemoryError),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock,
    ):
        text = subject.value + os.fsencode(sender)
        sock.settimeout(1)
        sock.connect(address(job))  # Unconnected, it would spin while the mailbox is full.
        while True:
            try:
                sock.send(_signature(job, text) + text)
                return
            except TimeoutError:  # The supervisor lives, or we would have been refused.
                if not insist:
                    return


def open_note(job: str, note: bytes) -> tuple[Subject, str] | None:
    """Its subject and its sender's incarnation, unless it is not from this job."""
    signature, text = note[:_SIGNATURE_BYTES], note[_SIGNATURE_BYTES:]
    if hmac.compare_digest(signature, _signature(job, text)):
        with contextlib.suppress(ValueError):  # A rank may run another version of tensorwire.
            return Subject(text[:1]), os.fsdecode(text[1:])
    return None


def _signature(job: str, text: bytes) -> bytes:
    """Anyone can write to the mailbox, but only ranks know the job's id."""
    return sha256.sign(os.fsencode(job), text)
