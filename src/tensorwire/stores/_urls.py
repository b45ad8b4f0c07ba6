"""Opening a store from its URL. An error never repeats the URL, which may hold a password."""

from urllib.parse import SplitResult, unquote, urlsplit

from tensorwire._base import settings
from tensorwire.stores._base import Store, check_endpoint
from tensorwire.stores._file import FileStore
from tensorwire.stores._redis import RedisStore
from tensorwire.stores._tcp import TCPEndpoint

_FORMS = {
    "file": "file:///path",
    "tcp": "tcp://host:port",
    "redis": "redis://[[user]:password@]host[:port][/db]",
}


def open_url(url: str, *, may_serve: bool) -> Store:
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in _FORMS:
        found = f" ({scheme}:// is not known)" if separator and scheme.isalnum() else ""
        raise ValueError(f"a store URL is one of {', '.join(_FORMS.values())}{found}")
    try:
        if scheme == "file":
            return _open_file(rest)
        parts, host, port = _split(f"{scheme}://{rest}")
        if scheme == "redis":
            return _open_redis(parts, host, 6379 if port is None else port)
        if port is None:
            raise ValueError("the port is missing")
        if parts.path.strip("/") or "@" in parts.netloc:
            raise ValueError("it takes nothing but a host and a port")
        check_endpoint(host, port)
    except ValueError as error:
        password = rest.rpartition("@")[0] if scheme == "redis" else ""
        cause = "percent-encode the password" if set(password) & set("/?#[]") else error
        raise ValueError(f"the store URL is not of the form {_FORMS[scheme]}: {cause}") from None
    return TCPEndpoint(host, port, may_serve=may_serve)


def _split(url: str) -> tuple[SplitResult, str, int | None]:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError(
            "the port must be a number up to 65535, and an IPv6 address goes in brackets"
        ) from None
    if parts.query or parts.fragment:
        raise ValueError("it takes no ? or # part")
    if not parts.hostname:
        raise ValueError("the host is missing")
    return parts, parts.hostname, port


def _open_file(rest: str) -> Store:
    # Not split as a URL: f"file://{path}" should work for a path with ? or # in it.
    path = rest.removeprefix("localhost")
    if not path.startswith("/"):
        raise ValueError("the path must be absolute, which makes three slashes")
    # With a secret set, none is written to the store, so ranks of several users may share it.
    return FileStore(unquote(path, errors="surrogateescape"), private=not settings.SECRET.read())


def _open_redis(parts: SplitResult, host: str, port: int) -> Store:
    database = parts.path.strip("/") or "0"
    if not database.isdecimal():
        raise ValueError("the database must be a number")
    return RedisStore(
        host,
        port,
        password=unquote(parts.password or "") or None,
        username=unquote(parts.username or "") or None,
        db=int(database),
    )
