"""What encryption needs: OpenSSL, and a key that comes from the secret."""

import contextlib
import functools
import importlib

from tensorwire import _core
from tensorwire._base import settings, sha256
from tensorwire._base.errors import Error

# The systems that our wheels reach back to, such as RHEL 8 and Ubuntu 20.04, have only the last.
LIBRARIES = (b"libssl.so.3", b"libssl.so.4", b"libssl.so.1.1")
RECORDS_PER_KEY = 1 << 23  # RFC 8446, section 5.5, allows 2**24.5.


def load_openssl() -> str:
    """Returns its version."""
    # Python may have its own OpenSSL, as under conda. The name then finds that copy.
    with contextlib.suppress(ImportError):
        importlib.import_module("_ssl")
    reasons = []
    for library in LIBRARIES:
        try:
            return _core.load_openssl(library)
        except RuntimeError as error:
            reasons.append(str(error))
    raise Error(
        f"encryption needs OpenSSL 1.1.1, 3 or 4, which cannot be loaded ({'; '.join(reasons)}): "
        "install it, as with `apt install libssl3`"
    )


def check_possible(secret: bytes) -> None:
    """Raise if encryption is asked for and something that it needs is missing."""
    if not settings.ENCRYPT.read():
        return
    if not secret:
        raise Error(
            "TENSORWIRE_ENCRYPT is on, but there is no secret to make the keys from: set "
            "TENSORWIRE_SECRET to the same random text for every process"
        )
    check_openssl()


def check_openssl() -> str:
    """Returns its version. A handshake that can never work would otherwise be tried and tried."""
    version = load_openssl()
    try:
        _shake_hands_with_ourselves()
    except (ConnectionError, RuntimeError) as error:
        raise Error(
            f"encryption needs TLS 1.3, which fails in {version} ({error}): see its configuration, "
            "which OPENSSL_CONF may name"
        ) from None
    return version


@functools.cache
def _shake_hands_with_ourselves() -> None:
    key = Key(bytes(16), b"trial")
    caller, acceptor = key.new_session(calls=True), key.new_session(calls=False)
    caller.shake_hands(b"")
    for speaker, listener in ((caller, acceptor), (acceptor, caller), (caller, acceptor)):
        rest, is_done = speaker.take_output(), listener.shake_hands(b"")
        while rest and not is_done:
            wanted = listener.wanted()
            rest, is_done = rest[wanted:], listener.shake_hands(rest[:wanted])


class Key:
    """The key for one listener. Its identity is sent in the clear, and starts with that id."""

    def __init__(self, listener: bytes, secret: bytes) -> None:
        self.identity = listener + sha256.sign(secret, b"twname" + listener)[:16]
        self._key = sha256.sign(secret, b"twpsk" + listener)

    def new_session(self, *, calls: bool) -> _core.TlsSession:
        load_openssl()
        return _core.TlsSession(calls, self.identity, self._key, RECORDS_PER_KEY)
