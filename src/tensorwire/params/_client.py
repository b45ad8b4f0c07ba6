"""`params.Client`."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, SupportsIndex, TypeAlias

import numpy as np

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.codecs import Codec, checked, decode, describe
from tensorwire.lowlevel import DEFAULT, Array, Library, Path, Timeout, map_leaves, to_numpy
from tensorwire.params import _checkpoint
from tensorwire.params import _protocol as protocol
from tensorwire.params._calls import Calls, built_or_attached, misfit
from tensorwire.params._objects import around, has_plain, unbuilt
from tensorwire.params._updates import Updates

Mode: TypeAlias = Literal["overwrite", "first", "accumulate"]

_RAISE: Any = object()
_PLAIN = int, float, complex, str, bytes, bytearray, set, frozenset, np.generic


class Client:
    """A rank's access to the `Server`s at the ranks `servers`. Its threads may share it.

    Every call is carried out whole or not at all, across servers too. A bad one raises `KeyError`,
    `IndexError`, `ValueError` or `TypeError` here, and changes nothing.

    `codec` compresses whatever is added to values: gradients, and stores and rows that accumulate.
    A call's own `codec` takes its place, and can also compress what is overwritten or read.
    """

    __module__ = "tensorwire.params"

    def __init__(
        self,
        comm: tw.Communicator,
        servers: SupportsIndex | Iterable[SupportsIndex] = 0,
        *,
        codec: Codec | None = None,
        name: str = "",
    ) -> None:
        ranks = protocol.checked_ranks("servers", servers, comm.size)
        if comm.rank in ranks:
            raise ValueError(
                f"rank {comm.rank} is a server, and gets its client from server.client()"
            )
        checked(codec)
        self._set_up(protocol.Groups.open(comm, ranks, name), codec)

    def _set_up(self, groups: protocol.Groups, codec: Codec | None) -> None:
        self._groups, self._servers = groups, groups.servers
        self._calls = Calls(groups)
        self._updates = Updates(self._calls, codec)
        self._leave = weakref.finalize(self, _disconnect, groups, self._calls)
        self._leave.atexit = False

    def get(
        self,
        key: str,
        out: Any = None,
        *,
        shared: bool = False,
        default: Any = _RAISE,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> Any:
        """The value of a key, or `default` if it is missing and that is given.

        It is newly allocated, or received into `out` as by `recv_into`. With `shared`, its arrays
        are in memory from `tw.empty`. If `out` has plain leaves, the result is a new tree with the
        stored ones, and with the arrays of `out`.
        """
        if isinstance(out, _PLAIN):
            raise TypeError(f"out must be an array or a tree, not a {type(out).__name__}")
        key = protocol.plain(key)
        outs = None if out is None else {key: out}
        try:
            if codec is not None or shared:
                return self.get_many([key], outs, shared=shared, codec=codec, timeout=timeout)[key]
            request = protocol.request(protocol.GET, [key])
            server = protocol.owner_of(key, self._servers)
            return self._calls.ask(server, request, timeout, outs)[key]
        except tw.MismatchError as error:
            _narrow_parts(error, key)
            raise
        except KeyError:
            if default is _RAISE:
                raise
            return default

    def get_many(
        self,
        keys: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        *,
        shared: bool = False,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> dict[str, Any]:
        """The values of several keys as they were at one moment.

        Without `keys`, they are those of `out`, such as a `state_dict()`, or else all there are.
        """
        if isinstance(keys, str) or not isinstance(out, Mapping | None):
            raise TypeError("get_many() takes a list of keys, and an out that maps keys to buffers")
        if shared and out is not None:
            raise ValueError("give either out or shared=True")
        if out is not None:  # Iterating over a TensorDict does not give its keys.
            out = {protocol.plain(key): buffer for key, buffer in out.items()}
        listed = out if keys is None else keys
        wanted = dict.fromkeys(() if listed is None else map(protocol.plain, listed))
        if out is not None:
            if missing := wanted.keys() - out.keys():
                raise ValueError(f"out has no buffer for {missing.pop()!r}")
            wanted = {key: out[key] for key in wanted}
        shares = dict.fromkeys(self._servers) if listed is None else self._split(wanted)
        asked = _asking_for(codec)
        parts = {
            rank: (protocol.GET, None if share is None else [*share], None, protocol.PLAIN, asked)
            for rank, share in shares.items()
        }
        direct = out is not None and codec is None
        found = {}
        for result in self._calls.run(parts, timeout, shares if direct else None):
            found.update(result if codec is None else decode(result, codec, builds=out is None))
        if out is not None and not direct:
            self._fill(found, wanted)
            mixed = {key: around(one, found[key]) for key, one in wanted.items() if has_plain(one)}
            made: dict[str, Any] = built_or_attached(mixed)
            return wanted | made
        if shared:
            found = map_leaves(_in_shared_memory, found)
        return {key: found[key] for key in (sorted(found) if listed is None else wanted)}

    def keys(self, *, timeout: Timeout = DEFAULT) -> list[str]:
        """Every key, sorted."""
        return sorted(key for keys in self._everywhere(protocol.KEYS, timeout) for key in keys)

    def store(
        self,
        key: str,
        value: object,
        mode: Mode = "overwrite",
        *,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> bool:
        """Put any value under a key, and return whether it was stored.

        With "first" a value that is already there stays. With "accumulate" the value is added to
        the one that is there, whose dtypes and shapes it must have.
        """
        if codec is None and mode == "overwrite":
            request = protocol.request(protocol.STORE, {protocol.plain(key): value}, "overwrite")
            return bool(self._calls.ask(protocol.owner_of(key, self._servers), request, timeout))
        return bool(self.store_many({key: value}, mode, codec=codec, timeout=timeout))

    def store_many(
        self,
        values: Mapping[str, Any],
        mode: Mode = "overwrite",
        *,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> int:
        """`store` several values, such as a `state_dict()`, as one update. Returns how many."""
        if mode not in protocol.MODES:
            raise ValueError(f"mode must be one of {protocol.MODES}, not {mode!r}")
        shares, option, adds = self._split(values), protocol.plain(mode), mode == "accumulate"
        return sum(self._updates.send(protocol.STORE, shares, option, codec, adds, timeout))

    def swap(self, key: str, value: object, *, timeout: Timeout = DEFAULT) -> Any:
        """Store a value and return the one that it replaced, or None, in one atomic step."""
        return self._exchange(protocol.SWAP, key, value, timeout)

    def add(self, key: str, delta: object = 1, *, timeout: Timeout = DEFAULT) -> Any:
        """Accumulate and return the sum, in one atomic step. A missing key counts as zero."""
        return self._exchange(protocol.ADD, key, delta, timeout)

    def delete(self, key: str, *, timeout: Timeout = DEFAULT) -> None:
        """Remove a key and free its value."""
        request = protocol.request(protocol.DELETE, protocol.plain(key))
        self._calls.ask(protocol.owner_of(key, self._servers), request, timeout)

    def pull_rows(
        self,
        key: str,
        rows: Any,
        out: Any = None,
        *,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> Any:
        """`table[rows]` of the array under a key, newly allocated or in `out`."""
        server, key = protocol.owner_of(key, self._servers), protocol.plain(key)
        request = protocol.PULL_ROWS, key, _row_numbers(rows), protocol.PLAIN, _asking_for(codec)
        if codec is None:
            return self._calls.ask(server, request, timeout, out)
        found = decode(self._calls.ask(server, request, timeout), codec)
        return found if out is None else self._fill(found, out)

    def push_rows(
        self,
        key: str,
        rows: Any,
        values: Any,
        mode: Literal["accumulate", "overwrite"] = "accumulate",
        *,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> None:
        """Add to rows of the array under a key, or overwrite them.

        A row that is named twice gets both additions, or the last of its new values.
        """
        if mode not in ("accumulate", "overwrite"):
            raise ValueError(f'mode must be "accumulate" or "overwrite", not {mode!r}')
        server, numbers = protocol.owner_of(key, self._servers), _row_numbers(rows)
        option, adds = (protocol.plain(key), numbers, protocol.plain(mode)), mode == "accumulate"
        self._updates.send(protocol.PUSH_ROWS, {server: values}, option, codec, adds, timeout)

    def push(
        self,
        gradients: Mapping[str, Any],
        *,
        codec: Codec | None = None,
        timeout: Timeout = DEFAULT,
    ) -> int:
        """Have the optimizer step on gradients, and return how many steps it has now made.

        Gradients that are None are left out. If the server has `sync`, this waits until every
        client has pushed. A timeout names those that have not, and withdraws these gradients.
        """
        shares = {
            rank: {key: gradient for key, gradient in share.items() if gradient is not None}
            for rank, share in self._split(gradients).items()
        }
        everywhere = {rank: shares.get(rank, {}) for rank in self._servers}
        steps: int = self._updates.send(protocol.PUSH, everywhere, None, codec, True, timeout)[0]
        return steps

    def configure(
        self, *, group: int | None = None, timeout: Timeout = DEFAULT, **options: Any
    ) -> list[dict[str, Any]]:
        """Change numbers of the optimizer, as in `configure(lr=0.01)`, in one group or in all.

        It returns the options of every parameter group, so `configure()` only reads them.
        """
        number = None if group is None else lowlevel.checked_integer("group", group, 0, 2**31)
        parts = unbuilt(options)
        plain = map_leaves(lambda _, x: x.item() if isinstance(x, np.generic) else x, parts)
        return list(self._everywhere(protocol.CONFIGURE, timeout, plain, number)[0])

    def save(self, path: str | os.PathLike[str], *, timeout: Timeout = DEFAULT) -> None:
        """Write all values and the optimizer's state, as of one moment, to a safetensors file.

        The file is on this rank's host. It is replaced atomically.
        """
        shares = lowlevel.without_building(self._everywhere, protocol.SAVE, timeout)
        _checkpoint.write(path, _checkpoint.joined(shares))

    def load(
        self, path: str | os.PathLike[str], *, optimizer: bool = True, timeout: Timeout = DEFAULT
    ) -> None:
        """Replace everything on the servers by what `save` wrote, with any number of servers.

        With `optimizer=False` only the values are loaded.
        """
        parts = {}
        for rank, share in _checkpoint.shares_of(_checkpoint.read(path), self._servers).items():
            option = bool(optimizer), share["optimizer"] if optimizer else None
            parts[rank] = protocol.request(protocol.LOAD, share["values"], option)
        self._calls.run(parts, timeout)

    def barrier(self, *, timeout: Timeout = DEFAULT) -> None:
        """Wait until every client that is still alive has called this or `join`."""
        self._calls.transact({self._servers[0]: protocol.request(protocol.BARRIER)}, timeout)

    def join(self, *, timeout: Timeout = DEFAULT) -> None:
        """Wait until every client has joined, closed or died, and close. The servers then end.

        A timeout names the clients that are missing, and leaves this one open.
        """
        self._calls.transact({self._servers[0]: protocol.request(protocol.JOIN)}, timeout)
        self.close()

    def close(self) -> None:
        """Leave without waiting for the other clients. Closing again does nothing."""
        if self._leave.alive:
            try:
                _disconnect(self._groups, self._calls)
            except BaseException as error:  # The servers would wait for a client that is half gone.
                _disconnect(self._groups, self._calls, error)
                raise
            self._leave.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()

    def _split(self, values: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
        """By server. The lead is among several, since it commits for them."""
        if not isinstance(values, Mapping):
            raise TypeError(f"expected a mapping of keys to values, not a {type(values).__name__}")
        shares: dict[int, dict[str, Any]] = {}
        for key, value in values.items():
            share = shares.setdefault(protocol.owner_of(key, self._servers), {})
            share[protocol.plain(key)] = value
        return shares if len(shares) == 1 else {self._servers[0]: {}} | shares

    def _exchange(self, operation: int, key: str, value: object, timeout: Timeout) -> Any:
        server, key = protocol.owner_of(key, self._servers), protocol.plain(key)
        try:
            return self._calls.ask(server, protocol.request(operation, {key: value}), timeout)[key]
        except tw.MismatchError as error:
            _narrow_parts(error, key)
            raise

    def _everywhere(self, operation: int, timeout: Timeout, *arguments: Any) -> list[Any]:
        request = protocol.request(operation, *arguments)
        return self._calls.run(dict.fromkeys(self._servers, request), timeout)

    def _fill(self, value: Any, out: Any) -> Any:
        try:
            return lowlevel.copy_tree(value, self._groups.requests, out)
        except tw.MismatchError as error:
            raise misfit(error, error.path) from None


class ColocatedClient(Client):
    """On the rank of a server, whose groups it shares."""

    def __init__(self, groups: protocol.Groups, codec: Codec | None) -> None:
        self._set_up(groups, codec)


def _disconnect(groups: protocol.Groups, calls: Calls, error: BaseException | None = None) -> None:
    calls.closed = True
    with contextlib.suppress(tw.ClosedError):
        if groups.requests.rank in groups.servers:  # The groups are this rank's server's too.
            for server in groups.servers:
                groups.requests.isend(protocol.request(protocol.LEAVE), server)
        else:
            groups.close(error)


def _narrow_parts(error: tw.MismatchError, key: str) -> None:
    """A server answers by key, but a call for one key has only its value as the result."""
    if parts := vars(error).get("value"):
        vars(error)["value"] = parts[key]


def _asking_for(codec: Codec | None) -> Any:
    return None if codec is None else describe(*checked(codec))


def _row_numbers(rows: Any) -> Array:
    rows = rows.gather() if isinstance(rows, lowlevel.Take) else rows
    numbers = to_numpy(rows) if lowlevel.is_array(rows) else np.asarray(rows)
    if numbers.size == 0:
        return numbers.astype(np.int64)
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"rows must be integers of up to 64 bits, not {numbers.dtype}")
    return numbers


def _in_shared_memory(path: Path, leaf: Any) -> Any:
    library, dtype = Library.find(leaf), getattr(leaf, "dtype", None)
    if not (isinstance(leaf, np.ndarray) or (library and library.element(dtype))):
        return leaf
    shared = tw.empty(leaf.shape, leaf.dtype)
    to_numpy(shared)[...] = to_numpy(leaf)
    return shared
