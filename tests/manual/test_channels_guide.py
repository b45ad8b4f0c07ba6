"""The snippets of docs/guides/channels.md."""

import asyncio
import contextlib
import re
from functools import partial

import numpy as np
import pytest
from support.children import DEADLINE
from support.manual import run_fragment
from support.pages import pages_of
from support.ranks import ranks

import tensorwire as tw

SHM = ["shm"]


run = partial(run_fragment, asyncio=asyncio, np=np, tw=tw)


def test_a_first_channel(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 2)
    assert re.findall(r"\((\d), 4\)", output) == ["8", "8", "3"]


@ranks(2, paths=SHM)
def test_giving_batches_to_a_channel(comm, snippets):
    def fill(batch):
        batch[:] = 7
        comm.side.tell(1, pages_of(batch))

    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            return run(snippets, steps=3, fill=fill, out=channel)
        got = [(pages_of(one["x"]), (one["x"] == 7).all()) for one in channel]
        assert got == [(comm.side.hear(0), True) for _ in range(3)]


@ranks(3, paths=SHM)
def test_a_stage_under_asyncio(comm, snippets):
    async def handle(request):
        return request * 2

    if comm.rank == 1:
        return asyncio.run(run(snippets, handle=handle)["stage"](comm))
    with tw.Channel(comm, 1) as channel:
        if comm.rank == 2:
            assert [*channel] == [0, 2, 4]
        else:
            for request in range(3):
                channel.send(request)


@ranks(3, paths=SHM)
def test_a_merge_goes_on_without_a_failed_sender(comm, snippets):
    if comm.rank == 0:
        trained, printed = [], []
        run(snippets, comm=comm, train=trained.append, print=printed.append)
        assert sorted(trained) == [10, 11, 20, 21]
        assert printed == ["going on without rank 2"]
        return
    with contextlib.suppress(ZeroDivisionError), tw.Channel(comm, 0) as out:
        out.send(10 * comm.rank)
        out.send(10 * comm.rank + 1)
        if comm.rank == 2:
            raise ZeroDivisionError


@ranks(2, paths=SHM, joins=False)
def test_a_merge_of_a_servers_clients(side, snippets):
    if side.rank == 1:
        address = side.hear(0)
        for batch in "first", "second":
            with tw.connect(address, timeout=DEADLINE) as client:
                with tw.Channel(client, 0) as out:
                    out.send(batch)
                assert side.hear(0) == batch
        return

    def train(batch):
        side.tell(1, batch)
        if batch == "second":
            asyncio.current_task().cancel()

    with tw.listen("tcp://127.0.0.1:0") as server, pytest.raises(asyncio.CancelledError):
        side.tell(1, server.address)
        asyncio.run(run(snippets, train=train)["learn"](server))
