"""What clients and servers say to each other.

A request is `(operation, payload, option, encoding, reply_codec)`, and its tag is the tag of its
reply. A reply is `(result,)` or a failure, `(kind, text)`. Tag 0 is for what must never be refused.

A request for one server is simply carried out. One for several is a two-phase commit. First each
of them checks its part and holds it (PREPARE), under a tag that is the call's id. Then one message
to the first server, the lead, commits it (COMMIT), and the lead tells the others (RUN). Results
come under the id plus one. A client that dies at any point has therefore changed everything or
nothing. Whatever waits for other clients goes this way too, and waits at the lead.

Such a call takes effect at the moment when the lead carries it out, and the others hear of that a
little later. So before one of them serves a request that conflicts with a part that it holds, it
asks the lead for an echo (SYNC, SYNCED), which comes behind every RUN that has been sent. Servers
thus wait for the lead, and never for a client.

A client that gives up on a call says so (ABANDON). The server withdraws what it still can, and its
receipt is the last that it sends about that call.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

import tensorwire as tw
from tensorwire.lowlevel import checked_integer, close_after_failure, duplicate, is_failure

# Operations on the data.
GET, STORE, SWAP, ADD, DELETE, KEYS, PULL_ROWS, PUSH_ROWS, PUSH, CONFIGURE, SAVE, LOAD = range(12)
# Operations that only wait.
BARRIER, JOIN = range(20, 22)
# From a client, about requests.
PREPARE, COMMIT, ABANDON, LEAVE, OUTCOME = range(30, 35)
# From the lead to the other servers.
RUN, FORGET, RETIRE, SYNCED = range(40, 44)
# From the other servers to the lead.
SYNC, DISCARD = range(50, 52)
# Within one server.
WAKE, LOST, REFUSED = range(60, 63)

# Encodings. The OUTCOME of a client's latest request with error feedback can be asked for.
PLAIN, ENCODED, FED_BACK = range(3)

MAY_WAIT = frozenset({PUSH, BARRIER, JOIN})
"""The operations that can wait for other clients."""

READS = frozenset({GET, KEYS, PULL_ROWS, SAVE})
WRITES = frozenset({STORE, SWAP, ADD, LOAD})
"""The operations whose payload maps keys to values, which may be of new shapes."""

MODES = ("overwrite", "first", "accumulate")

Failure: TypeAlias = tuple[str, str]
Request: TypeAlias = tuple[int, Any, Any, int, Any]

_ERRORS: tuple[type[Exception], ...] = (
    tw.TimeoutError,
    tw.ClosedError,
    KeyError,
    IndexError,
    TypeError,
    ValueError,
    OverflowError,
    MemoryError,
)


def request(operation: int, payload: Any = None, option: Any = None) -> Request:
    return operation, payload, option, PLAIN, None


def is_shortage(error: Exception) -> bool:
    """Torch's allocator for the CPU raises a plain `RuntimeError`."""
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return from_torch or isinstance(error, MemoryError)


def failure_of(error: Exception) -> Failure:
    if is_shortage(error):
        text = "the parameter server has no memory for this request, which had no effect"
        return "MemoryError", f"{text}: {error}" if error.args else text
    for kind in _ERRORS:
        if isinstance(error, kind):
            return kind.__name__, str(error.args[0] if kind is KeyError and error.args else error)
    return "Error", repr(error)


def error_of(failure: Failure, lead: int) -> Exception:
    name, text = failure
    if name == "PeerLostError":
        return tw.PeerLostError(text, lead)
    return next((kind for kind in _ERRORS if kind.__name__ == name), tw.Error)(text)


def plain(text: str) -> str:
    """A key or a mode. A member of a registered `StrEnum` would travel as an object."""
    return str.__str__(text) if type(text) is not str and isinstance(text, str) else text


def owner_of(key: object, servers: list[int]) -> int:
    """The rank of the server that holds a key."""
    if not isinstance(key, str):
        raise TypeError(f"a key must be a str, not {key!r}")
    if len(servers) == 1:
        return servers[0]
    # Not a CRC, whose low bits would put keys that differ in one digit on few of the servers.
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return servers[int.from_bytes(digest) % len(servers)]


def checked_ranks(
    what: str, ranks: SupportsIndex | Iterable[SupportsIndex], size: int
) -> list[int]:
    given = ranks if isinstance(ranks, Iterable) else [ranks]
    chosen = sorted(checked_integer(f"a rank in {what}", rank, 0, size - 1) for rank in given)
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"a rank appears twice in {what}: {chosen}")
    return chosen


@dataclass
class Groups:
    """The groups of one service. Two, so that one rank can be both a server and a client."""

    servers: list[int]
    requests: tw.Communicator
    replies: tw.Communicator

    @classmethod
    def open(cls, comm: tw.Communicator, servers: list[int], name: str) -> "Groups":
        if not servers:
            raise ValueError("there must be at least one server")
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if isinstance(comm, tw.ServerCommunicator | tw.ClientCommunicator) and servers != [0]:
            raise ValueError(f"among a server and its clients, servers must be 0, not {servers}")
        requests = duplicate(comm, f"tensorwire.params requests {name}")
        replies = duplicate(comm, f"tensorwire.params replies {name}")
        return cls(servers, requests, replies)

    def close(self, error: BaseException | None = None) -> None:
        for group in (self.replies, self.requests):
            if is_failure(error):
                close_after_failure(group)
            else:
                group.close()
