"""Opening a store from its URL. An error never repeats the URL, which may hold a password."""

import re
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from tensorwire._base import settings, typed
from tensorwire._bootstrap.net.hosts import host_and_port
from tensorwire.stores._base import Store
from tensorwire.stores._file import FileStore
from tensorwire.stores._redis import RedisStore
from tensorwire.stores._tcp import TCPEndpoint

_FORMS = {
    "file": "file:///path",
    "tcp": "tcp://host:port",
    "redis": "redis://[[user]:password@]host[:port][/db]",
    "env": "env://",
}
# Any other ? belongs to a path or a password.
_QUERY = re.compile(r"\?(?=[^?/@]*(?:rank|size|use_libuv)[^?/@]*=)([^?/@]*)/?$", re.IGNORECASE)
_ONLY_QUERY = "its ? part takes only rank and world_size"


def split_query(url: str) -> tuple[str, dict[str, int]]:
    """The bare URL, and the `rank` and `world_size` that it gives in torch's way."""
    url, numbers = typed.unquoted(url), dict[str, int]()
    if not (query := _QUERY.search(url)):
        return url, numbers
    for key, text in parse_qsl(query[1], keep_blank_values=True):
        key, text = key.strip().lower(), typed.unquoted(text)
        if key == "use_libuv":  # It chooses among torch's servers.
            continue
        if key not in ("rank", "world_size"):
            raise ValueError(f"the store URL is not valid: {_ONLY_QUERY}")
        if not re.fullmatch("[0-9]{1,18}", text) or numbers.setdefault(key, int(text)) != int(text):
            raise ValueError(f"the store URL is not valid: its {key} must be one whole number")
    return url[: query.start()].rstrip(), numbers


def open_url(url: str, *, may_serve: bool) -> Store | None:
    """`env://` opens nothing: as in torch, it leaves the choice to the environment."""
    scheme, separator, rest = split_query(url)[0].partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in _FORMS:
        found = f" ({scheme}:// is not known)" if separator and scheme.isalnum() else ""
        raise ValueError(f"a store URL is one of {', '.join(_FORMS.values())}{found}")
    try:
        if scheme == "file":
            return _open_file(typed.unquoted(rest))
        if scheme == "redis":
            return _open_redis(*_split(f"{scheme}://{rest}"))
        if scheme == "env":
            if rest.strip("/?"):
                raise ValueError(f"it takes no host or path, and {_ONLY_QUERY}")
            return None
        host, port = _tcp_endpoint(rest)
    except ValueError as error:
        password = rest.rpartition("@")[0] if scheme == "redis" else ""
        cause = "percent-encode the password" if set(password) & set("/?#[]") else error
        raise ValueError(f"the store URL is not of the form {_FORMS[scheme]}: {cause}") from None
    return TCPEndpoint(host, port, may_serve=may_serve)


def _tcp_endpoint(rest: str) -> tuple[str, int]:
    if "?" in rest:
        raise ValueError(_ONLY_QUERY)
    if re.search(r"[@#]|(?<![:/])/+[^/]", rest):
        raise ValueError("it takes nothing but a host and a port")
    return host_and_port(rest)


def _split(url: str) -> tuple[SplitResult, str, int | None]:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError(
            "the port must be a number up to 65535, and an IPv6 address goes in brackets"
        ) from None
    if parts.query or parts.fragment:
        raise ValueError(f"it takes no # part, and {_ONLY_QUERY}")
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


def _open_redis(parts: SplitResult, host: str, port: int | None) -> Store:
    database = parts.path.strip("/") or "0"
    if not database.isdecimal():
        raise ValueError("the database must be a number")
    return RedisStore(
        host,
        6379 if port is None else port,
        password=unquote(parts.password or "") or None,
        username=unquote(parts.username or "") or None,
        db=int(database),
    )
