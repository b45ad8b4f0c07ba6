"""SHA-256 that raises `MemoryError` when OpenSSL finds no memory.

Python raises `ValueError` then, which would pass for a damaged file or end a served store.
"""

import hashlib
import hmac
from collections.abc import Callable, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")


def digest(data: bytes) -> bytes:
    return digest_of_pieces([data])


def digest_of_pieces(pieces: Iterable[bytes]) -> bytes:
    """The SHA-256 of the pieces, joined. It raises `MemoryError` in a shortage."""
    state = _allocating(hashlib.sha256)
    for piece in pieces:
        state.update(piece)
    return _allocating(state.digest)


def sign(secret: bytes, message: bytes) -> bytes:
    return _allocating(hmac.digest, secret, message, "sha256")


def _allocating(function: Callable[..., _Result], *arguments: object) -> _Result:
    try:
        return function(*arguments)
    except ValueError as error:
        raise MemoryError("there is no memory for a hash") from error


# OpenSSL looks up an algorithm at its first use. If that finds no memory, it stays unsupported.
sign(b"", digest(b""))
