"""Reading a host and a port from what someone typed.

A join waits for a name that does not resolve, since a scheduler may publish it later. So what can
never be a name must be refused here.
"""

import re
import socket

from tensorwire._base import typed
from tensorwire._base.arguments import checked_integer
from tensorwire._bootstrap.net import sockets

_BAD_PORT = "the port must be a number up to 65535, and an IPv6 address goes in brackets"


def split_endpoint(text: str, *, lowest_port: int = 1) -> tuple[str, int | None]:
    """From `host`, `host:port` or `[address]:port`, perhaps with a scheme and a last slash."""
    text = re.sub(f"[{typed.QUOTES}]", "", text).strip()  # Each part may have brought its own.
    text = re.sub(r"^(?:tcp|https?)://", "", text, flags=re.IGNORECASE).rstrip("/")
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]") or sockets.is_address(text):
        return checked_host(text), None
    host, port = host.strip(), port.strip()
    bare_address = ":" in host and not re.fullmatch(r"\[.*\]", host)
    if bare_address or not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(_BAD_PORT)
    return checked_host(host), checked_integer("the port", int(port), lowest_port, 65535)


def host_and_port(text: str, *, lowest_port: int = 1) -> tuple[str, int]:
    """As `split_endpoint`, where a port is required."""
    host, port = split_endpoint(text, lowest_port=lowest_port)
    if port is None:
        hint = "; an IPv6 address goes in brackets" if ":" in host else ""
        raise ValueError(f"the port is missing{hint}")
    return host, port


def checked_host(text: str) -> str:
    """One name or address, without quotes or brackets."""
    host = typed.unquoted(text)
    if not host:
        raise ValueError("the host is missing")
    if re.fullmatch(r"\[[^\[\]]+\]", host):
        host = host[1:-1]
    host = re.sub(r"\[([0-9]+)\]", r"\1", host)  # A node list with one node in it.
    if sockets.is_address(host) or _is_name(host):
        return host
    if len(re.split(r"[,\s]+", host)) > 1 or re.search(r"\[[0-9]+-[0-9]+\]", host):
        hint = "it must be a single host, not a list"
    elif re.search(r"[$`{%<]", host):
        hint = "something in it was not expanded"
    else:
        hint = "it takes nothing but a host"
    raise ValueError(f"{text!r} is not a host name or an address: {hint}")


def _is_name(host: str) -> bool:
    if not re.fullmatch("[0-9.]+", host):
        return bool(re.fullmatch(r"\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?", host))
    try:
        socket.inet_aton(host)  # The resolver takes short forms, such as 127.1.
    except OSError:
        return False
    return "." in host or host == "0"  # Any other bare number was meant as a port.
