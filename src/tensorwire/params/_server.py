"""`params.Server`."""

import os
import types
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

import tensorwire as tw
from tensorwire.codecs import Codec, checked
from tensorwire.lowlevel import Deadline, copy_tree, new_lock, without_building
from tensorwire.params import _checkpoint
from tensorwire.params import _protocol as protocol
from tensorwire.params._client import Client, ColocatedClient
from tensorwire.params._interrupts import without_interrupts
from tensorwire.params._objects import BuiltValues
from tensorwire.params._serving import Serving
from tensorwire.params._shard import Shard

if TYPE_CHECKING:
    import torch


class Server:
    """Holds values for `Client`s, under keys that are strings.

    It starts with a copy of `values`. `servers` lists the ranks that share the keys among them, by
    default this one alone. Each may be given all the values, and keeps its share. `clients` are by
    default all other ranks, or on a communicator from `tw.listen` whoever connects. `name` tells
    apart several services on one communicator.

    `optimizer` is a `torch.optim` optimizer whose parameters are among the values. They are not
    copied, so the model that they belong to is trained in place. It steps on each push, or with
    `sync` on the mean of one push from every client. `known_codecs` are the codecs of your own
    that clients use.
    """

    __module__ = "tensorwire.params"

    def __init__(
        self,
        comm: tw.Communicator,
        values: Mapping[str, Any] | None = None,
        *,
        servers: SupportsIndex | Iterable[SupportsIndex] | None = None,
        clients: Iterable[SupportsIndex] | None = None,
        optimizer: "torch.optim.Optimizer | None" = None,
        sync: bool = False,
        known_codecs: Iterable[Codec] = (),
        name: str = "",
    ) -> None:
        ranks = protocol.checked_ranks(
            "servers", comm.rank if servers is None else servers, comm.size
        )
        if comm.rank not in ranks:
            raise ValueError(f"rank {comm.rank} is not one of the servers {ranks}")
        takes_all = clients is None and isinstance(comm, tw.ServerCommunicator)
        if clients is None:
            clients = () if takes_all else set(range(comm.size)) - set(ranks)
        self._clients = protocol.checked_ranks("clients", clients, comm.size)
        if sync and optimizer is None:
            raise ValueError("sync=True needs an optimizer to step")
        if not isinstance(values, Mapping | None):
            raise TypeError(f"values must map keys to values, not be a {type(values).__name__}")
        given = {} if values is None else {protocol.plain(k): v for k, v in values.items()}
        codecs = checked(known=known_codecs)
        self._shard = _first_shard(comm, ranks, given, optimizer, bool(sync))
        # Last, so that a constructor that fails does not use up the groups that clients wait on.
        self._groups = protocol.Groups.open(comm, ranks, name)
        listed = None if takes_all else self._clients
        self._serving = Serving(self._groups, self._shard, listed, bool(sync), codecs)
        self._busy = new_lock()
        self._served = self._has_client = False

    @property
    def values(self) -> Mapping[str, Any]:
        """This server's share of the values, to be read before or after `serve`."""
        return types.MappingProxyType(BuiltValues(self._shard.table.values))

    @property
    def steps(self) -> int:
        """How often the optimizer has stepped."""
        return self._shard.training.steps if self._shard.training else 0

    def serve(self) -> None:
        """Answer requests until every client has joined, closed or died.

        One that takes whoever connects answers until its communicator is closed.
        Ctrl-C ends it between two requests. It can then be called again, to go on.
        """
        with self._idle("serve()"):
            if self._served:
                raise tw.ClosedError("this server has already served")
            self._serving.pausing = False
            without_interrupts(self._serve, self._serving.pause)
            # A client on this rank may still be reading its last replies from the same groups.
            if self._groups.requests.rank not in self._clients:
                self._groups.close()
            self._served = True

    def _serve(self) -> None:
        try:
            with np.errstate(all="ignore"):  # A warning could break off an update.
                self._serving.run()
        except BaseException as error:
            self._served = True
            is_closed = isinstance(error, tw.ClosedError) and self._groups.requests.closed
            self._groups.close(error)
            if not (is_closed and self._serving.takes_all):
                raise

    def client(self, *, codec: Codec | None = None) -> Client:
        """The client on this server's own rank, for use while another thread runs `serve`."""
        rank = self._groups.requests.rank
        if rank not in self._clients and not self._serving.takes_all:
            raise ValueError(f"rank {rank} must be among the clients, as in clients=range(size)")
        if self._has_client:
            raise ValueError("a rank has one client, which its threads may share")
        checked(codec)
        client = ColocatedClient(self._groups, codec)
        self._has_client = True
        self._serving.add_own_client()
        return client

    def save(self, path: str | os.PathLike[str]) -> None:
        """`Client.save`, for the only server, before or after `serve`."""
        if len(self._groups.servers) > 1:
            raise ValueError("this server has only a share of the keys; use Client.save")
        with self._idle("save()"):
            if self._shard.torn:
                raise tw.Error("cannot save: the server failed in the middle of an update")
            _checkpoint.write(path, self._shard.snapshot())

    def load(self, path: str | os.PathLike[str], *, optimizer: bool = True) -> None:
        """`Client.load` for this server's share, before `serve`."""
        with self._idle("load()"):
            if self._serving.holds_parts():
                raise tw.Error("load() cannot be called while clients' calls are under way")
            shares = _checkpoint.shares_of(_checkpoint.read(path), self._groups.servers)
            share = shares[self._groups.requests.rank]

            def load() -> None:
                action = self._shard.plan_load(share["values"], (optimizer, share["optimizer"]))
                torn, self._shard.torn = self._shard.torn, True
                action()
                self._shard.torn = torn and not optimizer

            without_interrupts(load)

    def _idle(self, call: str) -> AbstractContextManager[None]:
        if self._busy.locked():
            raise tw.Error(f"{call} cannot be called while the server runs; use a client")
        self._shard.table.follow_parameters()
        return Deadline(0).holding(self._busy, "the server")


def _first_shard(
    comm: tw.Communicator,
    servers: list[int],
    values: Mapping[str, Any],
    optimizer: "torch.optim.Optimizer | None",
    sync: bool,
) -> Shard:
    rank = comm.rank
    shard = Shard(lambda key: protocol.owner_of(key, servers) == rank)
    if optimizer is not None:
        from tensorwire.params._training import Training

        shard.training = Training(optimizer, values, shard.table, shard.owns, sync)
    rest = {k: v for k, v in values.items() if shard.owns(k) and k not in shard.table.parameters}
    shard.table.values.update(without_building(copy_tree, rest, comm))
    return shard
