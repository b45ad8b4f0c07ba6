"""OpenSSL's error for a hash that there is no memory for does not reach the caller."""

import hashlib
import hmac

import pytest
from support.ranks import ranks
from support.shortage import out_of_memory

from tensorwire._base import sha256


@ranks(1, paths=["shm"])
def test_a_hash_that_finds_no_memory_raises_memory_error_and_can_be_repeated(comm):
    for call in (lambda: sha256.digest(b"text")), lambda: sha256.sign(b"secret", b"text"):
        with pytest.raises(MemoryError), out_of_memory(cached=range(1032, 0, -16)):
            call()
    assert sha256.digest_of_pieces([b"te", b"xt"]) == hashlib.sha256(b"text").digest()
    assert sha256.sign(b"secret", b"text") == hmac.digest(b"secret", b"text", "sha256")
